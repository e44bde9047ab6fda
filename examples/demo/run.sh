#!/bin/sh
# Asks a model three questions that are not in the data, tunes it, and asks again.
set -e

ask() {
    plait chat --model "$1" --max_new_tokens 48 --prompt \
        "What is the capital of France?" "How do I keep a plant alive?" "Who am I talking to?"
}

echo "== Before"
ask HuggingFaceTB/SmolLM2-135M-Instruct
printf '\n== Training\n'
plait sft examples/demo/lora.yaml
printf '\n== After\n'
ask output/demo/checkpoint-36
