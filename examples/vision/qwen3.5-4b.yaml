# Qwen3.5-4B with its MTP head, on eight 80 GB GPUs as TP2 × DP4. It has not been run.
#   plait sft examples/vision/qwen3.5-4b.yaml --dataset SHARDS --vision_root IMAGES
model: Qwen/Qwen3.5-4B
nproc_per_node: 8
tensor_model_parallel_size: 2
sequence_parallel: true
torch_dtype: bfloat16
max_length: 2048
max_pixels: 1048576  # 1,024 tokens
global_batch_size: 64
micro_batch_size: 4
mtp_num_layers: 1
freeze_vit: false
freeze_aligner: false
lr: 1e-5
vit_lr: 2e-6
min_lr: 1e-6
lr_warmup_fraction: 0.03
save_total_limit: 2
async_save: true
output_dir: output/qwen3.5-4b
