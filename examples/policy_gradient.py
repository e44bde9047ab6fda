"""Teaches a model to answer with a digit, by REINFORCE with a clipped ratio, on two ranks.

python examples/policy_gradient.py [MODEL]
"""

import sys

import torch

from plait import Config, Example, TokenObjective, Trainer

ANSWERS = ["1", "2", "3", "x", "y", "z"]
ROUNDS, SAMPLES, CLIP = 12, 16, 0.2


class ClippedPolicyGradient(TokenObjective):
    metrics = ("clipped",)

    def per_token(self, log_probs, values):
        ratio = (log_probs - values["old_log_probs"]).exp()
        bounded = ratio.clamp(1 - CLIP, 1 + CLIP)
        gain = torch.minimum(ratio * values["advantage"], bounded * values["advantage"])
        return {"loss": -gain, "clipped": ratio != bounded}


def improve(session):
    """Runs on every rank. All draw the same samples, and Plait divides the work."""
    question = [{"role": "user", "content": "Say one character."}]
    prompt = session.tokenizer.apply_chat_template(question, add_generation_prompt=True)[
        "input_ids"
    ]
    answers = [session.tokenizer.encode(text, add_special_tokens=False) for text in ANSWERS]
    choices = [Example.of(prompt + a, [0] * len(prompt) + [1] * len(a)) for a in answers]
    rewards = torch.tensor([float(text.isdigit()) for text in ANSWERS])
    generator = torch.Generator().manual_seed(0)

    expected_rewards = []
    for _ in range(ROUNDS):
        # A real run would sample from a rollout engine, and send it `session.weights()`.
        log_probs = session.log_probs(choices)
        policy = torch.stack([row.sum() for row in log_probs]).softmax(0)
        drawn = torch.multinomial(policy, SAMPLES, replacement=True, generator=generator)
        advantages = rewards[drawn] - rewards[drawn].mean()
        batch = [
            Example.of(
                choices[index].tokens,
                [0] * len(prompt) + [1] * len(answers[index]),
                old_log_probs=log_probs[index],
                advantage=advantage,
            )
            for index, advantage in zip(drawn.tolist(), advantages.tolist(), strict=True)
        ]
        for _ in range(2):
            metrics = session.forward_backward(batch, ClippedPolicyGradient())
            session.optim_step()
        expected_rewards.append(float(policy @ rewards))
        if session.is_main:
            print(f"expected reward {expected_rewards[-1]:.3f}  clipped {metrics['clipped']:.0%}")
    return expected_rewards


if __name__ == "__main__":
    model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    config = Config(
        model=model, tuner_type="lora", lr=3e-4, lr_decay_style="constant", nproc_per_node=2
    )
    history = Trainer(config).run(improve)
    print(f"from {history[0]:.3f} to {history[-1]:.3f}")
