# Teaches a small chat model to answer like a pirate. The 48 rows are model-written.
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: examples/demo/pirate.jsonl
tuner_type: lora
global_batch_size: 4
train_iters: 36
lr: 1e-3
lr_warmup_iters: 2
output_dir: output/demo
