"""Answers prompts with Plait's own decoder, on one device."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from plait.batch import Example
from plait.checkpoint.files import read_json
from plait.checkpoint.source import open_model
from plait.config import ChatConfig
from plait.config.layout import LayoutSettings
from plait.config.steps import BatchSettings
from plait.data import end_of_turn_tokens, prompt_example
from plait.data.conversation import PLACEHOLDER, Message
from plait.errors import UserError
from plait.models.layers.context import Pass
from plait.models.readout import Readout
from plait.parallel.collate import collate
from plait.parallel.world import World, choose_device
from plait.train import devices
from plait.train.build import open_placer, open_tokenizer
from plait.train.engine import Engine
from plait.train.placement import Placement, compute_dtype
from plait.train.reporters.kernels import report_kernels
from plait.train.trained_with import adopt_training_settings


class Chat:
    def __init__(self, config: ChatConfig) -> None:
        source = open_model(config)
        source.require_weights()
        if source.blueprint.spec.head != "tokens":
            raise UserError(f"{config.model} gives scores, not text. Use `plait eval`.")
        self._config, self.notes = adopt_training_settings(config, source)
        self._tokenizer = open_tokenizer(source, config)
        self._placer = open_placer(source, self._tokenizer, self._config)
        self._check_images(config.images)
        for flag in ("max_pixels", "vision_root"):
            if self._placer is None and getattr(config, flag) is not None:
                self.notes.append(f"--{flag} has no effect, since the model reads text only")
        self._stops = end_of_turn_tokens(self._tokenizer)
        if (path := source.side_files.get("generation_config.json")) is not None:
            ends = read_json(path).get("eos_token_id", [])
            self._stops |= set(ends if isinstance(ends, list) else [ends])

        world = World(choose_device())
        placement = Placement.of(LayoutSettings(), source.blueprint.spec, ranks=1)
        dtype = compute_dtype(config.torch_dtype, world.device)
        mesh = placement.connect(world)
        kernels = devices.kernel_table(config, world.device, dtype)
        self._engine = Engine(source.blueprint, placement, mesh, dtype, BatchSettings(), kernels)
        report_kernels(world, kernels, failures_only=True)
        self._engine.store.load(source.weights())
        self._generator = torch.Generator(world.device).manual_seed(config.seed)
        self.reset()

    def reset(self) -> None:
        system = self._config.system
        self._messages: list[Message] = [{"role": "system", "content": system}] if system else []

    def _check_images(self, images: Sequence[str]) -> None:
        if images and self._placer is None:
            raise UserError(f"{self._config.model} reads text only, and cannot be shown images.")
        if images and self._config.stage == "pt":
            raise UserError("Images need the chat template: add --stage sft.")

    def answer(self, prompt: str, images: Sequence[str] = ()) -> Iterator[str]:
        """The answer's text, piece by piece. The exchange joins the conversation."""
        self._check_images(images)
        messages = [*self._messages, _question(prompt, images)]
        if self._config.stage == "pt":
            if not (ids := self._tokenizer(prompt)["input_ids"]):
                raise UserError("The prompt is empty, and the model needs some text to continue.")
            context = Example.of(ids, weights=0)
        else:
            context = prompt_example(self._tokenizer, messages, self._placer)
        tokens, shown, text = [], "", ""
        for token in self._generate(context):
            tokens.append(token)
            text = self._tokenizer.decode(tokens)
            if not text.endswith("\ufffd"):  # a character's other bytes are still to come
                yield text[len(shown) :]
                shown = text
        yield text[len(shown) :]
        self._messages = [*messages, {"role": "assistant", "content": text}]

    @torch.no_grad()
    def _generate(self, context: Example) -> Iterator[int]:
        engine, run = self._engine, Pass(cache={})
        room = engine.blueprint.spec.max_positions - len(context)
        if room <= 0:
            raise UserError(
                f"The conversation has {len(context)} tokens; the model takes from 1 to "
                f"{engine.blueprint.spec.max_positions - 1}."
            )
        decoder = engine.decoders[0].eval()
        rotary = engine.blueprint.spec.rotary
        # Under mRoPE an image takes fewer positions than it has tokens.
        position = (
            int(context.coordinates().max()) + 1 if rotary and rotary.sections else len(context)
        )
        batch = collate([context], engine.mesh)
        for count in range(min(room, self._config.max_new_tokens)):
            token = self._pick(decoder(None, batch, _last_logits, run))
            if token in self._stops:
                return
            yield token
            batch = collate([Example.of([token], weights=0)], engine.mesh)
            positions = batch.positions + position + count
            batch = replace(batch, lengths=(len(context) + count + 1,), positions=positions)

    def _pick(self, logits: Tensor) -> int:
        logits = logits[: len(self._tokenizer)]  # spare rows stand for no text
        if self._config.temperature == 0:
            return int(logits.argmax())
        chances, tokens = (logits / self._config.temperature).softmax(0).sort(descending=True)
        chances[chances.cumsum(0) - chances >= self._config.top_p] = 0
        return int(tokens[torch.multinomial(chances, 1, generator=self._generator)])


def _question(prompt: str, images: Sequence[str]) -> Message:
    """Without placeholders, the images come first."""
    if not images:
        return {"role": "user", "content": prompt}
    kinds = PLACEHOLDER.findall(prompt)
    if kinds and kinds != ["image"] * len(images):
        raise UserError(f"The message needs no placeholder, or {len(images)} of <image>.")
    content = prompt if kinds else "<image>" * len(images) + prompt
    return {"role": "user", "content": content, "media": [("image", path) for path in images]}


def _last_logits(readout: Readout) -> Tensor:
    last = torch.tensor([len(readout.states) - 1], device=readout.states.device)
    return readout.logits(last)[0]
