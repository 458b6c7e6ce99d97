"""Stores and views as a trainer's datasets."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeGuard

from tokenway.batching.loader import LoaderOptions
from tokenway.batching.order.ahead import block_to_read_in_order
from tokenway.core.errors import DataError, check_int, check_mapping, check_options
from tokenway.integrations.trainers.loader import TrainerLoader
from tokenway.integrations.trainers.tokenizer import TrainerTokenizer
from tokenway.integrations.transformers.private import EpochPlan, TrainerHooks
from tokenway.integrations.trl import trainers as trl
from tokenway.integrations.trl.private import TrlHooks, logits_for_labels_only, masks_past_the_token_count, stand_in_for
from tokenway.rows.batch import Batch
from tokenway.rows.located import MappedRows
from tokenway.views.inputs import as_view
from tokenway.views.view import View

if TYPE_CHECKING:
    from torch import Tensor, device, nn
    from transformers import TrainingArguments

    from tokenway.batching.order.trace import TracedRow

STATE_FILE = "tokenway_loader.json"
_SET_BY_TRAINER = ("model", "accumulation")
_ONE_EXAMPLE_A_LINE: LoaderOptions = {"layout": "padded", "padding_side": "right", "completion_mask": True}


def _is_ours(dataset: object) -> TypeGuard[View | MappedRows]:
    return isinstance(dataset, View | MappedRows)


class TrainerMixin(TrainerHooks, TrlHooks):
    """Lets `Trainer`, `SFTTrainer`, `DPOTrainer` or `KTOTrainer` take stores and views as they are. List it first:

        class MyTrainer(tw.TrainerMixin, trl.SFTTrainer): ...

    The trainer's own arguments set the batch size, the seed and the accumulation. Each checkpoint holds the loader's
    state, so a resume goes on with the very next rows, at any world size. Packs are tried on the model before its first
    step. The trainer's tokenizer must agree with the stores' ids, and is saved with the chat template that they used.
    Any other dataset is left to the trainer.

    Args:
        train_dataset: a store or a view. Give it by keyword.
        loader_options: for the `Loader`, such as `max_tokens`, `shuffle_block` or `mlm_probability`.
        remix: let a resumed run have a mix with other weights or sources, as in `Loader.load_state_dict`.
        *args, **kwargs: the trainer's own. `eval_dataset` may be a store, a view or a dict of them.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if any(base.__module__ == "transformers.trainer" for base in cls.__mro__[: cls.__mro__.index(TrainerMixin)]):
            raise DataError("TrainerMixin has no effect after the trainer", "List it first.", cls.__name__)

    def __init__(
        self,
        *args: object,
        train_dataset: object = None,
        loader_options: LoaderOptions | None = None,
        remix: bool = False,
        **kwargs: object,
    ) -> None:
        check_mapping("loader_options", loader_options)
        self._options, self._remixes = loader_options or {}, remix
        check_options(self._options, [name for name in LoaderOptions.__annotations__ if name not in _SET_BY_TRAINER])
        self._trl = trl.trl_trainer_of(self)
        self._newest: TrainerLoader | None = None
        self._loader: TrainerLoader | None = None  # That of the latest `train`.
        self._evaluated: TrainerLoader | None = None
        self._before_step: tuple[int, Mapping[str, object]] | None = None
        self._at_start: tuple[int, Mapping[str, object] | None] = (0, None)  # The steps done, and the state.
        if isinstance(train_dataset, str | Path):
            raise DataError("train_dataset is a path", "Give tw.Store.open(path), or tw.prepare's result.")
        if _is_ours(train_dataset):
            for name in ("data_collator", "formatting_func"):
                if kwargs.get(name) is not None:
                    raise DataError(f"{name} would not be used", "Leave it out. loader_options shapes the batches.")
            if self._trl:
                configs = (one for one in (kwargs.get("args"), *args) if hasattr(one, "output_dir"))
                trl.check_arguments(next(configs, None))
                train_dataset = stand_in_for(train_dataset)
        if train_dataset is not None:
            kwargs["train_dataset"] = train_dataset
        super().__init__(*args, **kwargs)
        self._saved_tokenizer = TrainerTokenizer(self.processing_class)

    def trace(self, step: int) -> list[TracedRow]:
        """The rows behind the loss that was logged at `step`, each with its source, file and line.

        Steps count from 1, as in the logs. It is a step of the latest `train`, or before any, of a run from the start.
        """
        if not _is_ours(self.train_dataset):
            raise DataError("only a store or a view can be traced", "Give one as train_dataset.")
        loader = self._make_loader(self.train_dataset, "train") if self._loader is None else self._loader
        done, state = self._at_start
        steps_since = check_int("step", step, done + 1) - done - 1
        return loader.trace(steps_since, since=state, accumulation=self.args.gradient_accumulation_steps)

    def get_train_dataloader(self) -> object:
        """A new loader, at the start of the first epoch."""
        self._newest = None
        if not _is_ours(self.train_dataset):
            return super().get_train_dataloader()
        self._newest = self._make_loader(self.train_dataset, "train")
        return self._newest

    def get_eval_dataloader(self, eval_dataset: object = None) -> object:
        """Batch a store or view in order, for `evaluate`. Other datasets are left to the trainer."""
        self._evaluated = None
        rows = self.eval_dataset if eval_dataset is None else eval_dataset
        rows = self.eval_dataset[rows] if isinstance(rows, str) else rows
        if not _is_ours(rows):
            return super().get_eval_dataloader(eval_dataset)
        return self._in_order(self._make_loader(rows, "predict" if self.compute_metrics else "evaluate"))

    def get_test_dataloader(self, test_dataset: object) -> object:
        """Batch a store or view in order, for `predict`. Other datasets are left to the trainer."""
        self._evaluated = None
        if not _is_ours(test_dataset):
            return super().get_test_dataloader(test_dataset)
        if block_to_read_in_order(as_view(test_dataset)):  # Regrouped rows would not be those that the caller holds.
            cause = "these rows are read from all over a store that is larger than its cache"
            raise DataError(cause, "Predict on the store itself or on windows(shuffle=False), or raise cache_bytes.")
        return self._in_order(self._make_loader(test_dataset, "predict"))

    def get_resumed_dataloader(self, dataloader: object, num_batches: int) -> object:
        """Ours is in its place already."""
        return dataloader if self._loader is not None else super().get_resumed_dataloader(dataloader, num_batches)

    def set_initial_training_values(self, args: TrainingArguments, dataloader: object) -> tuple[int, ...]:
        """Resumes the loader, and counts the epochs and steps from where it is."""
        values = super().set_initial_training_values(args, dataloader)
        self._loader, self._before_step = self._newest, None
        if self._loader is None:
            return values
        done = self._resume(self._loader, Path(self._resumed_from)) if self._resumed_from else 0
        self._at_start = done, self._loader.state_dict()
        accumulation, max_steps = args.gradient_accumulation_steps, args.max_steps
        if max_steps <= 0:
            max_steps = done + self._loader.steps_until(args.num_train_epochs, accumulation)
        return self._loader.epoch_after(max_steps - done, accumulation), *values[1:-1], max_steps

    def get_batch_samples(self, epoch_iterator: Iterator[object], num_batches: int, device: device) -> object:
        """Fetch one optimizer step's batches, and note the loader's state from before them."""
        if self._loader is not None:
            self._loader.require_isolation(self.model)  # Only now is a sharded model sure to be ready to run.
            # A checkpoint that a signal asks for may come before these batches are trained on.
            self._before_step = self.state.global_step, self._loader.state_dict()
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    def prediction_step(self, *args: object, **kwargs: object) -> object:
        """Evaluate one batch, once the model is known to keep packed examples apart."""
        if self._evaluated is not None:
            self._evaluated.require_isolation(self.model)
        return super().prediction_step(*args, **kwargs)

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Tensor],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> object:
        """Compute the trainer's own loss. For `SFTTrainer` on the CPU, only the labelled tokens get logits."""
        with contextlib.ExitStack() as stack:
            if self._trl is trl.SFT and isinstance(inputs, Batch):
                inputs = dict(inputs)
                if "attention_mask" in inputs and getattr(inputs["attention_mask"], "ndim", 4) == 4:
                    stack.enter_context(masks_past_the_token_count(model, inputs))
                needs_all_logits = return_outputs or self.compute_loss_func or self.label_smoother
                if self.args.device.type == "cpu" and not (needs_all_logits or self.args.torch_compile):
                    stack.enter_context(logits_for_labels_only(self.model, inputs))
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    def _make_loader(self, rows: View | MappedRows, purpose: Literal["train", "evaluate", "predict"]) -> TrainerLoader:
        args, view, is_training = self.args, as_view(rows), purpose == "train"
        self._check_setup(view, is_training)
        self._saved_tokenizer.check_ids(view)
        if is_training:
            self._saved_tokenizer.take_template(view)
        scores_rows = bool(self._trl and self._trl.scores_rows)
        tensor_ranks = self.get_tp_size()
        options = self._loader_options(purpose)
        # trl has KTO's rows shuffled beforehand, and asks for `sequential` only to keep its mismatched answers.
        shuffle = args.train_sampling_strategy != "sequential" or self._trl is trl.KTO
        if not is_training:  # Only for the cache's sake are packs and windows made again, of neighbours.
            options["shuffle_block"] = block_to_read_in_order(view)
            shuffle = options["shuffle_block"] is not None
        loader = TrainerLoader(
            view,
            self._batch_size_in_use() if is_training else args.eval_batch_size,
            shuffle=shuffle,
            seed=args.seed if args.data_seed is None else args.data_seed,
            rank=args.process_index // tensor_ranks,
            world_size=args.world_size // tensor_ranks,
            drop_last=args.dataloader_drop_last and is_training,
            return_tensors="pt",
            pin_memory=args.dataloader_pin_memory,
            **options,
        )
        if loader.is_packed and args.n_gpu > 1:
            raise DataError("nn.DataParallel would tear a packed batch apart", "Launch with torchrun, or don't pack.")
        sums_tokens = self.model_accepts_loss_kwargs and args.average_tokens_across_devices
        is_causal = view.schema.rules.is_causal and not self._options.get("mlm_probability")
        loader.repeats_rows = scores_rows or not (is_causal and sums_tokens)
        if self._trl is trl.KTO:
            loader.finish = lambda batch: trl.finish_for_kto(batch, view.schema, self)
        return loader

    def _loader_options(self, purpose: str) -> LoaderOptions:
        """What the trainer's arguments come to, under what the caller gave."""
        args, options = self.args, LoaderOptions(model=self.model)
        options["group_by_length"] = args.train_sampling_strategy == "group_by_length"
        options["balance"] = args.train_sampling_strategy == "batch_rebalance"
        if self._trl and (args.device.type == "cuda" or args.pad_to_multiple_of != trl.PADDING_FOR_CUDNN):
            options["pad_to_multiple_of"] = args.pad_to_multiple_of
        if self._trl is trl.SFT and args.padding_free:
            options["layout"] = "flat"
        options |= self._options
        if options.get("layout") == "megatron":
            raise DataError("a transformers model can't take the megatron layout", "Use 'padded' or 'flat'.")
        if purpose == "predict":  # Predictions are gathered line by line.
            options["layout"], options["total_length"] = "padded", None
        if self._trl and self._trl.scores_rows:
            for name, needed in _ONE_EXAMPLE_A_LINE.items():
                if options.get(name, needed) != needed:
                    raise DataError(f"{self._trl.name} needs {name}={needed!r}", "Leave it out of loader_options.")
            options |= _ONE_EXAMPLE_A_LINE
        return options

    def _check_setup(self, view: View, is_training: bool) -> None:
        args = self.args
        if self.get_cp_size() * self.get_sp_size() > 1:
            cause = "TrainerMixin has no context or sequence parallelism"
            raise DataError(cause, "Turn it off, or write a loop around a Loader with cp_size.")
        if args.accelerator_config.split_batches:
            raise DataError("split_batches is on", "Turn it off, and give each rank's batch size.")
        if self._trl:
            trl.check_rows(self._trl, view, args, packing=is_training and getattr(args, "packing", False))
        elif is_training and trl.is_judged(view.schema.rules) and not self._has_own_loss():
            cause = f"Trainer's loss would teach the bad answers of {view.schema.kind} rows too"
            raise DataError(cause, "Use DPOTrainer or KTOTrainer, or write your own compute_loss.")

    def _has_own_loss(self) -> bool:
        definers = [base for base in type(self).__mro__ if "compute_loss" in vars(base)]
        return len(definers) > 2 or self.compute_loss_func is not None  # Two are this class and `Trainer`.

    def _in_order(self, loader: TrainerLoader) -> object:
        """accelerate shares these batches out, since it can then gather each row's prediction once and in order."""
        from torch.utils.data import DataLoader

        self._evaluated = loader
        size, drop_last = self.args.eval_batch_size, self.args.dataloader_drop_last
        numbers = range(len(loader.rows))
        return self.accelerator.prepare(DataLoader(numbers, size, collate_fn=loader.take, drop_last=drop_last))  # type: ignore[arg-type]

    def _resume(self, loader: TrainerLoader, checkpoint: Path) -> int:
        """Returns the optimizer steps that are done."""
        from transformers.trainer import TRAINER_STATE_NAME

        trainer_state = json.loads((checkpoint / TRAINER_STATE_NAME).read_text())
        afresh = "To start the checkpoint's epoch afresh, set ignore_data_skip=True."
        if self.args.ignore_data_skip:
            loader.set_epoch(int(trainer_state["epoch"] or 0))
            return trainer_state["global_step"]
        try:
            state = json.loads((checkpoint / STATE_FILE).read_bytes())
        except (OSError, ValueError) as error:
            raise DataError(f"it has no loader's state that can be read ({error})", afresh, str(checkpoint)) from None
        try:
            loader.load_state_dict(state, remix=self._remixes)
        except DataError as error:
            raise DataError(error.cause, f"{error.remedy} {afresh}", str(checkpoint)) from None
        return trainer_state["global_step"]

    def _first_epoch(self) -> int | None:
        return None if self._loader is None else self._loader.epoch

    def _plan_epoch(self, epoch: int) -> EpochPlan | None:
        if self._loader is None:
            return None
        self._loader.set_epoch(epoch)
        return self._loader.plan(self.args.gradient_accumulation_steps)

    def _save_loader(self, checkpoint: Path) -> None:
        if self._loader is not None:
            step, state = self._before_step or (None, {})
            if step != self.state.global_step:
                state = self._loader.state_dict()
            checkpoint.mkdir(parents=True, exist_ok=True)
            (checkpoint / STATE_FILE).write_text(json.dumps(state))
