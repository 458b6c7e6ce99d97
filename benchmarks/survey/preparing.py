"""`prepare` on each task and kind of file, and recipes. Both sides load the tokenizer, read the file and write rows."""

import json
import lzma
import math
import tarfile
import zipfile
from functools import partial

import datasets
import openpyxl
import pyarrow.parquet as pq
import transformers as hf

import tokenway as tw
from benchmarks import chats, inputs
from benchmarks.inputs import BERT, GPT2, SMOLLM
from benchmarks.survey import samples, scripts
from benchmarks.survey.jobs import fresh, job, run_command, run_script
from benchmarks.survey.samples import folder_of

PAIRS, TOOLS = chats.TEMPLATES / "smollm2_training.jinja", chats.TEMPLATES / "qwen2_5_training.jinja"
SMALL = 100


def is_good(record):
    return record["stars"] >= 3


def as_text(record):
    return {"text": record["body"].strip()}


def packed(suffix, count):
    """Texts in another kind of file. An archive has them in ten members."""

    def write(path):
        source = samples.jsonl("labelled texts" if suffix == "xlsx" else "texts", count)
        lines = source.read_bytes().splitlines(keepends=True)
        members = {f"part-{n}.jsonl": b"".join(part) for n, part in enumerate(samples.batched(lines, count // 10))}
        if suffix == "jsonl.xz":
            path.write_bytes(lzma.compress(source.read_bytes()))
        elif suffix == "zip":
            with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
                for name, data in members.items():
                    archive.writestr(name, data)
        elif suffix == "tar":
            with tarfile.open(path, "w") as archive:
                for name, data in members.items():
                    (member := fresh(name)).write_bytes(data)
                    archive.add(member, name)
        else:
            book = openpyxl.Workbook()
            for row in (["text", "label"], *(list(json.loads(line).values()) for line in lines)):
                book.active.append(row)
            book.save(path)

    return inputs.built(f"survey-{count}.{suffix}", write)


def tagged(count):
    blocks = inputs.data_file("tagging/wnut17_train.conll").read_text().replace("\n\t\n", "\n\n").strip().split("\n\n")
    return inputs.built(f"survey-{count}.conll", lambda path: path.write_text("\n\n".join((blocks * 3)[:count])))


def rollout_lines(count):
    return inputs.jsonl(f"survey-rollouts-{count}.jsonl", lambda: pq.read_table(samples.rollouts(count)).to_pylist())


def add_task(name, large, script, peer="tokenizers", tokenizer=BERT, *, file=None, command=False, **options):
    """Rows for a small and a large file, and with `command`, for whole processes too."""
    file = file or partial(samples.jsonl, name)
    template = [options["chat_template"]] if "chat_template" in options else []

    @job(f"prepare: {{:,}} {name}", peer, SMALL, large)
    def in_python(count):
        path, folder = file(count), folder_of(tokenizer)
        return (
            lambda: tw.prepare(path, fresh(), folder, quiet=True, **options).path,
            lambda: script(path, folder, fresh(), *template),
            has_tokens,
        )

    def whole_process(count):
        path, folder = file(count), folder_of(tokenizer)
        flags = [f"--{option.replace('_', '-')}={value}" for option, value in options.items()]
        return (
            lambda: prepare_command(path, folder, *flags),
            lambda: run_script(script, path, folder, fresh(), *template),
            has_tokens,
        )

    if command:
        job(f"tokenway prepare: {{:,}} {name}", peer, SMALL, large)(whole_process)


def prepare_command(path, folder, *flags, **options):
    run_command("prepare", path, "--tokenizer", folder, "--out", out := fresh(), *flags, **options)
    return out


def has_tokens(store, count):
    """Nearly as many, since transformers leaves out the step of SmolLM2's tokenizer that splits off digits."""
    return math.isclose(tw.Store.open(store).manifest.counts["tokens"], count, rel_tol=0.01)


add_task("labelled texts", 30_000, scripts.labelled)
add_task("tagged sentences", 10_000, scripts.tagged, file=tagged)
add_task("multi-label texts", 30_000, scripts.multi_label)
add_task("retrieval rows", 5000, scripts.retrieval, command=True)
add_task("multiple-choice questions", 6000, scripts.multiple_choice)
add_task("SQuAD questions", 4000, scripts.squad, command=True, max_length=384, stride=128)
add_task("stepwise solutions", 10_000, scripts.stepwise, "gigatoken", GPT2)
add_task("preference pairs", 4000, scripts.chats, "datasets.map", SMOLLM, command=True, chat_template=PAIRS)
add_task("tool-calling chats", 1500, scripts.chats, "datasets.map", SMOLLM, chat_template=TOOLS)
add_task("rows of ids in Parquet", 60_000, scripts.ready_made, "pyarrow", SMOLLM, file=samples.rollouts, command=True)
add_task("rows of ids in JSON Lines", 6000, scripts.ready_made, "pyarrow", SMOLLM, file=rollout_lines)
add_task("texts in xz", 10_000, scripts.texts, file=partial(packed, "jsonl.xz"))
add_task("texts in a zip", 10_000, scripts.texts, file=partial(packed, "zip"), command=True)
add_task("texts in a tar", 10_000, scripts.texts, file=partial(packed, "tar"))
add_task("labelled texts in xlsx", 30_000, scripts.labelled, file=partial(packed, "xlsx"))
add_task(
    "pages, with where and map",
    20_000,
    scripts.good_pages,
    file=partial(samples.jsonl, "rated pages"),
    where=is_good,
    map=as_text,
)


@job("tokenway prepare: {:,} texts on standard input", "tokenizers", SMALL, 30_000)
def standard_input(count):
    data, folder = samples.jsonl("texts", count).read_bytes(), folder_of(BERT)
    return (
        lambda: prepare_command("-", folder, input=data),
        lambda: run_script(scripts.texts, "-", folder, fresh(), input=data),
        has_tokens,
    )


@job("prepare: a Dataset of 3,000 chats", "datasets.map")
def dataset():
    records = samples.real("preference/kto_en_demo.json") * 10
    rows = datasets.Dataset.from_list([{"messages": record["messages"]} for record in records])
    tok, peer = tw.Tokenizer.load(folder_of(SMOLLM)), hf.AutoTokenizer.from_pretrained(folder_of(SMOLLM))
    return (
        lambda: tw.prepare(rows, fresh(), tok, quiet=True).path,
        lambda: chats.with_datasets(rows, peer),
        lambda own, other: has_tokens(own, len(scripts.flat(other.data.column("input_ids"))[0])),
    )


def write_recipe(paths):
    sources = {f"part{number}": {"inputs": str(path), "views": ["dedup"]} for number, path in enumerate(paths)}
    (recipe := fresh("recipe.yaml")).write_text(json.dumps({"tokenizer": folder_of(BERT), "sources": sources}))
    return recipe


BUILDS = [(count, state) for count in (SMALL, 10_000) for state in ("anew", "with nothing to do")]


def recipe_inputs(count, state):
    """The files, and functions that give our recipe and the peer's folder."""
    paths = [samples.jsonl("texts", size) for size in (count, count // 5)]
    if state == "anew":
        return paths, lambda: write_recipe(paths), fresh
    recipe, out = write_recipe(paths), fresh()
    scripts.cached_mix(paths, folder_of(BERT), out)
    return paths, lambda: recipe, lambda: out


@job("build: {:,} texts and a fifth as many, {}", "tokenizers", *BUILDS)
def build(count, state):
    paths, recipe, out = recipe_inputs(count, state)
    return (
        lambda: tw.build(recipe(), quiet=True),
        lambda: scripts.cached_mix(paths, folder_of(BERT), out()),
        lambda mixed, rows: len(mixed) == rows,
    )


@job("tokenway build: {:,} texts and a fifth as many, {}", "tokenizers", *BUILDS)
def build_command(count, state):
    paths, recipe, out = recipe_inputs(count, state)
    return (
        lambda: run_command("build", recipe()),
        lambda: run_script(scripts.cached_mix, paths, folder_of(BERT), out()),
        lambda printed, rows: f" {rows:,} " in printed.partition("Total")[2],
    )
