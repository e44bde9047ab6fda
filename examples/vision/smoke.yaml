# The Qwen3.5 job in miniature, for any machine: random weights, and nothing to download.
# The rows are model-written, and their images drawn by a script.
model: examples/vision/tiny-qwen3.5
dataset: examples/vision/shapes.jsonl
freeze_vit: false
freeze_aligner: false
mtp_num_layers: 1
global_batch_size: 8
train_iters: 60
lr: 3e-3
lr_warmup_iters: 5
logging_steps: 10
output_dir: output/vision-smoke
