"""`ControlledModel`: a trained checkpoint, ready to answer."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ctrlkit.attributes.protocol import Attribute
from ctrlkit.core.chat import ChatEncoder
from ctrlkit.core.dial import Dial, Target
from ctrlkit.core.messages import Prompt
from ctrlkit.core.request import Request, Result
from ctrlkit.decoding.engine import Engine
from ctrlkit.decoding.job import Job
from ctrlkit.decoding.steering import steerer_for
from ctrlkit.decoding.stream import Stream
from ctrlkit.decoding.vocabulary import Vocabulary
from ctrlkit.engines.choice import LLAMA_CPP, LOCAL, VLLM, check_engine
from ctrlkit.engines.local.opening import open_local_engine
from ctrlkit.errors import CtrlkitError
from ctrlkit.libraries import Library
from ctrlkit.model import loading
from ctrlkit.model.conditioning import Conditioner
from ctrlkit.model.device_map import DeviceMap, read_device_map
from ctrlkit.model.guide import Guide
from ctrlkit.store import hub
from ctrlkit.store.combining import Source, open_checkpoints
from ctrlkit.store.manifest import GUIDE, UNTUNED, Manifest
from ctrlkit.store.output import digest
from ctrlkit.store.runs import model_digest

llama_cpp = Library("ctrlkit.engines.llama_cpp.opening")
vllm = Library("ctrlkit.engines.vllm.opening")

Targets = Mapping[str, Target]


class ControlledModel:
    """Safe to share between threads, whose requests then share batches."""

    def __init__(
        self,
        manifest: Manifest,
        folder: Path | None = None,
        *,
        device: str | None = None,
        device_map: DeviceMap | None = None,
        dtype: str | None = None,
        batch_size: int = 32,
        fast: bool = True,
        engine: str = LOCAL,
        gguf: Source | None = None,
        engine_options: Mapping[str, Any] | None = None,
    ) -> None:
        """Loads no weights until `load` or the first answer. With no folder, it is the base model."""
        if not isinstance(batch_size, int) or not 1 <= batch_size <= 1024:
            raise CtrlkitError(
                f"The batch size is {batch_size!r}, but must be a whole number from 1 to 1024."
            )
        hardware = {"device": device, "device_map": device_map, "dtype": dtype}
        check_engine(manifest, engine, gguf, engine_options, **hardware)
        self.engine_name, self.gguf = engine, None if gguf is None else Path(gguf).resolve()
        self.engine_options = dict(engine_options or {})
        self._hardware: dict[str, Any] = hardware
        self.manifest, self.folder, self.batch_size, self._fast = manifest, folder, batch_size, fast
        self.device = loading.choose_device(device)
        self.device_map = read_device_map(device_map)
        self.dtype = loading.choose_dtype(dtype, self.device, exact_on_cpu=True)
        # Guides leave the model as it is, or as a fine-tuned checkpoint beneath them made it.
        frozen = replace(manifest, method=UNTUNED, dials=()), None
        self._beneath = (manifest.tuned or frozen) if manifest.method == GUIDE else (manifest, folder)
        model, home = self._beneath
        source = (str(home), None) if home else (model.base_model, model.base_revision)
        encoder = ChatEncoder(loading.load_tokenizer(*source), model.template_variables, model.eos_ids)
        if manifest.tokenizer_digest and manifest.tokenizer_digest != encoder.digest:
            raise CtrlkitError(
                f"{source[0]}'s tokenizer has changed since training. Put it back, or train again."
            )
        self.manifest = replace(
            manifest, dials=tuple(d.with_tokenizer(encoder.encode_text) for d in manifest.dials)
        )
        self.conditioner = Conditioner(
            model.method, [d.with_tokenizer(encoder.encode_text) for d in model.dials], encoder
        )
        self.vocabulary = Vocabulary(encoder)
        self.steerers = {
            dial.name: steerer_for(dial, Guide.load(dial.guide, manifest.fits), self.vocabulary)
            for dial in self.manifest.dials
            if dial.guide
        }
        self._loading = threading.Lock()
        self._engine: Engine | None = None

    @classmethod
    def from_pretrained(
        cls,
        folder: Source | Sequence[Source],
        *,
        attributes: Sequence[Attribute] = (),
        load: bool = True,
        revision: str | None = None,
        token: str | None = None,
        **options: Any,
    ) -> ControlledModel:
        """Opens a checkpoint: a folder, or a Hub id, which `revision` and `token` go with.

        A list of them combines guides that were trained apart.
        `attributes` hands back any that were trained as objects rather than plugins. `options` are `device`,
        `device_map`, `dtype`, `batch_size`, and `fast=False` for transformers' own layers and cache, a row at
        a time. `engine` is "local", "vllm", or "llama.cpp" with a `gguf` file, and `engine_options` go to
        that engine. With `load=False` the weights wait for the first answer.
        """
        model = cls(*open_checkpoints(folder, attributes, revision, token), **options)
        return model.load() if load else model

    @classmethod
    def from_base(cls, name: str, **options: Any) -> ControlledModel:
        """Any chat model as it is, with no dials, on the same decode loop."""
        return cls(loading.base_manifest(name), None, **options)

    def untuned(self) -> ControlledModel:
        """The base model, with dials that act only through decoding. It shows what training buys."""
        options: dict[str, Any] = self._hardware | {"batch_size": self.batch_size, "fast": self._fast}
        options |= {"engine": self.engine_name, "gguf": self.gguf, "engine_options": self.engine_options}
        dials = tuple(replace(dial, guide=None) for dial in self.manifest.dials)
        base = replace(self.manifest, method=UNTUNED, dials=dials, tuned=None, tokenizer_digest=None)
        return ControlledModel(base, None, **options)

    def push_to_hub(
        self, repo_id: str, *, private: bool = True, overwrite: bool = False, token: str | None = None
    ) -> str:
        """Uploads the checkpoint's own files and its card, and returns the repository's address."""
        if self.folder is None:
            raise CtrlkitError("This is a base model, with no checkpoint to push. Train one first.")
        if any(dial.guide and dial.guide.parent != self.folder for dial in self.manifest.dials):
            raise CtrlkitError("These dials come from several checkpoints. Push each by itself.")
        return hub.push(self.folder, repo_id, private=private, overwrite=overwrite, token=token)

    @property
    def dials(self) -> dict[str, Dial]:
        return {dial.name: dial for dial in self.manifest.dials}

    @property
    def runs_on(self) -> str:
        """The engine and its settings, or the local one's device and precision."""
        if self.engine_name == LOCAL:
            return f"{self.device}, {str(self.dtype).removeprefix('torch.')}"
        options = (f"{name}={value}" for name, value in sorted(self.engine_options.items()))
        weights = self.gguf.name if self.gguf else self._hardware["dtype"]
        return ", ".join(filter(None, [self.engine_name, weights, *options]))

    @property
    def digest(self) -> str:
        """Stands for the weights and dials, so that work is resumed only by the model that began it."""
        own = model_digest(self.manifest, self.folder)
        if self.engine_name == LOCAL:
            return own
        file = self.gguf and (self.gguf.name, self.gguf.stat().st_size)
        return digest([own, self.engine_name, file, self.engine_options.get("quantization")])

    def load(self) -> ControlledModel:
        _ = self.engine
        return self

    def generate(self, prompt: Prompt, controls: Targets | None = None, **options: Any) -> Result:
        """One answer. `options` are the other fields of `Request`."""
        return self.stream(prompt, controls, **options).result

    def stream(self, prompt: Prompt, controls: Targets | None = None, **options: Any) -> Stream:
        job = self.prepare(Request(prompt, {} if controls is None else controls, **options))
        return Stream(self.engine, job)

    def generate_batch(
        self, prompts: Sequence[Prompt], controls: Targets | Sequence[Targets] | None = None, **options: Any
    ) -> list[Result]:
        """An answer for each prompt, in order. `controls` is one mapping for all, or one for each."""
        if isinstance(prompts, str):
            raise CtrlkitError("generate_batch takes a list of prompts. For one prompt, call generate.")
        each = (
            [controls or {}] * len(prompts) if controls is None or isinstance(controls, Mapping) else controls
        )
        if len(each) != len(prompts):
            raise CtrlkitError(
                f"There are {len(prompts)} prompts but {len(each)} sets of controls. Match them."
            )
        requests = [
            Request(prompt, targets, **options) for prompt, targets in zip(prompts, each, strict=True)
        ]
        for request in requests:
            self.prepare(request)
        return [stream.result for stream in self._start_each(requests) if isinstance(stream, Stream)]

    def generate_each(self, requests: Iterable[Request]) -> Iterator[Result | CtrlkitError]:
        """For each request in order, its result or the error that it met. Requests are read as needed."""
        for stream in self._start_each(requests):
            try:
                yield stream.result if isinstance(stream, Stream) else stream
            except CtrlkitError as error:
                yield error

    def _start_each(self, requests: Iterable[Request]) -> Iterator[Stream | CtrlkitError]:
        """Keeps enough later requests under way to fill the batch."""
        engine, ahead = self.engine, deque[Stream | CtrlkitError]()
        for request in requests:
            try:
                ahead.append(Stream(engine, self.prepare(request)))
            except CtrlkitError as error:
                ahead.append(error)
            if len(ahead) > 8 * self.batch_size:
                yield ahead.popleft()
        yield from ahead

    def prepare(self, request: Request) -> Job:
        """Raises CtrlkitError if the request can't be served. Needs no weights."""
        return Job(request, self.manifest, self.conditioner, self.vocabulary, self.steerers)

    @property
    def engine(self) -> Engine:
        """Loads the weights, once, whichever threads ask."""
        with self._loading:
            self._engine = self._engine or self._open_engine()
        return self._engine

    def _open_engine(self) -> Engine:
        size, options = self.batch_size, self.engine_options
        if self.engine_name == VLLM:
            dtype = self._hardware["dtype"]
            parts = self.manifest, self.conditioner, self.vocabulary, list(self.steerers.values())
            engine = vllm.open_vllm_engine(*parts, dtype, size, options)
            context = min(self.manifest.context_length, engine.context_length)
            self.manifest = replace(self.manifest, context_length=context)
            return engine
        if self.engine_name == LLAMA_CPP:
            return llama_cpp.open_llama_engine(self.manifest, self.conditioner, self.gguf, size, options)
        place = self.device_map or self.device
        return open_local_engine(*self._beneath, self.conditioner, place, self.dtype, size, self._fast)
