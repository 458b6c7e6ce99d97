import pytest

import tokenway as tw
from tokenway.core.files.locations import Locator
from tokenway.jobs.recipes.recipe import read_recipe

RECIPE = """\
tokenizer: some/model
prepare:
  max_length: 1e3
held_out:
  quiz: {store: ../quiz}
sources:
  web: &web
    inputs: [a.jsonl, "s3://bucket/*.jsonl"]
    prepare:
      classes: [yes, no, null, 01]
      template_options: {think: false, level: 1e1, word: "no", rest: [2, 010]}
      separator: \\n--\\n
      chat: no
    weight: .5
    views:
      - dedup
      - decontaminate: {against: quiz}
      - split: {shares: 1_000, part: 0}
  2024:
    <<: *web
    prepare: {max_length: null}
    weight: 2
views:
  - pack:
size: 2.5e9
"""


@pytest.fixture
def read(tmp_path):
    def read(old="", new="", encoding="utf-8"):
        assert old in RECIPE
        (tmp_path / "f.py").touch()
        (tmp_path / "r.yaml").write_text(RECIPE.replace(old, new), encoding)
        return read_recipe(tmp_path / "r.yaml", Locator())

    return read


def test_each_value_is_read_as_its_option_takes_it(read, tmp_path):
    recipe = read()
    web, other = recipe.sources
    options = dict(web.origin.options)
    assert [*map(str, options.pop("inputs"))] == [str(tmp_path / "a.jsonl"), "s3://bucket/*.jsonl"]
    assert options == {
        "tokenizer": "some/model",
        "max_length": 1000,
        "classes": ["yes", "no", "null", "01"],
        "template_options": {"think": False, "level": 10.0, "word": "no", "rest": [2, "010"]},
        "separator": "\n--\n",
        "chat": False,
    }
    views = [
        ("dedup", {}),
        ("decontaminate", {"against": ["quiz"]}),
        ("split", {"shares": 1000, "part": 0}),
        ("pack", {}),
    ]
    assert [view[:2] for view in web.views] == [view[:2] for view in other.views] == views
    assert (other.name, other.origin.options["max_length"]) == ("2024", None)
    assert recipe.mix.options == {"size": 2_500_000_000, "weights": [0.5, 2]}
    assert type(recipe.mix.options["size"]) is int
    assert (recipe.out, recipe.held_out[0].origin.options["path"]) == (tmp_path / "r-stores", tmp_path.parent / "quiz")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_the_same(read, encoding):
    assert read("\n", "\r\n", encoding) == read()


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("sources:", "source:", 6, "Did you mean 'sources'"),
        ("max_length: 1e3", "max_len: 1e3", 3, "Did you mean 'max_length'"),
        ("max_length: 1e3", "overwrite: true", 3, "prepare has no key 'overwrite'"),
        ("max_length: 1e3", "storage_options: {}", 3, "has no key"),
        ("max_length: 1e3", "overflow: trunkate", 3, "Did you mean 'truncate'"),
        ("1e3", "0", 3, "at least 1"),
        ("1e3", "010", 3, "Give a whole number"),
        ("1e3", "1.5", 3, "Give a whole number"),
        ("1e3", "1:30", 3, "Give a whole number"),
        ("1e3", "[5]", 3, "max_length is a list"),
        ("1e3", "1e999", 3, "from 0 to"),
        ("1e3", "# later", 3, "has no value"),
        ("1e3", "!!python/object/apply:int [5]", 3, "has the tag"),
        ("  max_length", "\tmax_length", 3, "there is a tab"),
        (": some", ":\xa0some", 1, "no-break space"),
        ("[a.jsonl, ", "[*.jsonl, ", 8, "put quotes"),
        ('"no"', "no", 11, "a word or a truth value"),
        ("chat: no", "chat: 0", 13, "true or false"),
        ("chat: no", "classes: [a]", 13, "'classes' is on line 10 too"),
        ("chat: no", "where: 'lambda r: True'", 13, "A recipe holds no code"),
        ("chat: no", "map: os:system", 13, "A recipe holds no code"),
        ("chat: no", "map: g.py:f", 13, "there is no file"),
        ("chat: no", "map: s3://bucket/f.py:f", 13, "at a URL"),
        ("chat: no", "chat_template: '{{ messages }}'", 13, "is Jinja code"),
        ("weight: .5", "weight: 0,5", 14, "Give a number"),
        ("weight: .5", "weight: .nan", 14, "Give a number"),
        ("weight: .5", "weight: -1", 14, "from 0 to"),
        ("weight: .5", "split: train", 14, "Put it under prepare"),
        ("weight: .5", "store: old", 7, "web has inputs and store"),
        ("weight: .5", "open: {}", 14, "does not go with inputs"),
        ("    weight: .5\n", "", 7, "web has no weight"),
        ("- dedup", "- dedupe", 16, "Did you mean 'dedup'"),
        ("- dedup", "- dedup: {n: 3}", 16, "It takes none"),
        ("- dedup", "- {dedup: , pack: }", 16, "must be one view"),
        ("- dedup", "- subset: {mask: m.npy, stop: 3}", 16, "Give one of the two"),
        ("against: quiz", "against: web", 17, "held_out has no 'web'"),
        (", part: 0", "", 18, "split has no part"),
        ("2024:", "web:", 19, "'web' is on line 7 too"),
        ("2024:", "Quiz:", 19, "'Quiz' is on line 5 too"),
        ("2024:", "../up:", 19, "Use letters"),
        ("- pack:", "- pack:\n    length: 9", 25, "no key 'length'"),
        ("size: 2.5e9", "phases: []", 14, "each phase has its own weight"),
        ("size: 2.5e9", "---\nsize: 1", 25, "not valid YAML"),
        ("tokenizer: some/model", "seed: 1", 1, "the recipe has no tokenizer"),
    ],
)
def test_a_mistake_is_refused_with_its_line(read, old, new, line, message):
    with pytest.raises(tw.DataError, match=rf"r\.yaml:{line}: .*{message}"):
        read(old, new)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"", "is empty"),
        (b"# caf\xc3\xa9\nout: caf\xe9\n", ":2: this is not UTF-8"),
        (b"sources: &a {<<: *a}", "holds itself"),
        (b"sources: {a: {store: a}, b: {store: b}}\nphases:\n- {size: 5, weights: {a: 1}}", ":1: no phase names b"),
        (b"sources: {a: {store: a}}\nphases:\n- {size: 5, weights: {b: 1}}", ":3: weights has no key 'b'"),
        (b"sources: {a: {store: a}}\nphases:\n- {size: 5, weights: {a: 0}}", ":3: every weight is 0"),
        (b"sources: {a: {store: a, views: decontaminate}}", ":1: there is nothing to decontaminate against"),
        (b"tokenizer: a\nsources: {a: {inputs: a, prepare: {map: r.py:f}}}", ":2: map names the recipe itself"),
    ],
)
def test_other_mistakes(text, message, tmp_path):
    (tmp_path / "r.py").write_bytes(text)
    with pytest.raises(tw.DataError, match=message):
        tw.build(tmp_path / "r.py")
    assert len([*tmp_path.iterdir()]) == 1
