"""Jobs that overlap, in a bucket and on a disk whose locks don't reach the other machine."""

import contextlib
import itertools

import pytest

import tokenway as tw
from tokenway.core.files.folders import names_in
from tokenway.core.files.locations import locate
from tokenway.store.native import claim
from tokenway.store.native.claim import Claim
from tokenway.store.native.staging import Staging

OLD, ONE, OTHER = ([{"text": word}] for word in ("one", "one two", "one two three"))


@pytest.fixture(params=["bucket", "nfs"])
def outs(request, tmp_path, monkeypatch):
    """New places."""
    monkeypatch.setattr("fcntl.flock", lambda *_: None)
    root = locate("it", request.getfixturevalue("s3").url) if request.param == "bucket" else tmp_path
    return (root / str(number) for number in itertools.count())


@contextlib.contextmanager
def meanwhile(owner, step, job):
    """Runs `job` just before the first call of `step`."""
    call, waiting = getattr(owner, step), [job]

    def interrupted(*arguments, **options):
        while waiting:
            waiting.pop()()
        return call(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, step, interrupted)
        yield
    assert not waiting


def assert_holds(out, toy, *records):
    store = tw.Store.open(out)
    tw.verify(store)
    assert [row["input_ids"].tolist() for row in store] == [
        [*toy.encode(one["text"]), toy.eos_id] for one in itertools.chain(*records)
    ]
    assert set(names_in(out)) == {"tokenway.json", *(name.partition("/")[0] for name in store.manifest.files())}
    assert not names_in(out / ".tokenway-partial")


@pytest.mark.parametrize(("owner", "step", "mode"), [(Staging, "start_job", "overwrite"), (Claim, "commit", "append")])
def test_the_first_to_finish_wins_and_the_other_can_run_again(outs, toy, owner, step, mode):
    out = tw.prepare(OLD, next(outs), toy).path
    other = lambda: tw.prepare(OTHER, out, toy, overwrite=True)  # noqa: E731
    with meanwhile(owner, step, other), pytest.raises(tw.DataError, match="finished first"):
        tw.prepare(ONE, out, toy, **{mode: True})
    assert_holds(out, toy, OTHER)
    tw.prepare(ONE, out, toy, **{mode: True})
    assert_holds(out, toy, *([OTHER, ONE] if mode == "append" else [ONE]))


@pytest.mark.parametrize("is_new", [True, False])
def test_a_job_that_slept_after_its_last_check_still_loses(outs, toy, is_new, monkeypatch):
    out = next(outs)
    if not is_new:
        tw.prepare(OLD, out, toy)
    check, rivals = Claim.check, [lambda: tw.prepare(OTHER, out, toy, overwrite=True)]

    def sleeping(self):
        check(self)
        checks.append(self)
        if len(checks) == 2:  # That in `commit`.
            rivals.pop()()

    checks = []
    monkeypatch.setattr(Claim, "check", sleeping)
    with pytest.raises(tw.DataError, match="finished first"):
        tw.prepare(ONE, out, toy, overwrite=True)
    assert_holds(out, toy, OTHER)


def test_a_job_that_fails_or_has_nothing_to_do_leaves_a_running_one_alone(outs, toy):
    out = tw.prepare(OLD, next(outs), toy).path

    def others():
        tw.prepare(OLD, out, toy)
        with pytest.raises(tw.DataError, match="another append"):
            tw.prepare([{"text": "a"}], out, toy, append=True, fast=False)

    with meanwhile(Staging, "publish", others):
        tw.prepare(ONE, out, toy, append=True)
    assert_holds(out, toy, OLD, ONE)


def test_a_winner_deletes_nothing_that_a_later_job_needs(outs, toy):
    """The later job brings back the very files that the winner has just listed as unused."""
    out = tw.prepare(OLD, next(outs), toy).path
    with meanwhile(Claim, "_is_in_use", lambda: tw.prepare(OLD, out, toy, overwrite=True)):
        tw.prepare(ONE, out, toy, overwrite=True)
    assert_holds(out, toy, OLD)


def test_what_a_job_killed_after_publishing_left_is_deleted_by_the_next(outs, toy, monkeypatch):
    out = tw.prepare(OLD, next(outs), toy).path
    with monkeypatch.context() as patch:
        patch.setattr(claim.Claim, "release", lambda self: None)
        tw.prepare(ONE, out, toy, overwrite=True)
    assert not tw.prepare(ONE, out, toy).is_new
    assert_holds(out, toy, ONE)


def test_a_shard_made_with_other_options_is_never_carried_on(outs, toy):
    """The first job marks its shard done after the second has put its own name on the folder."""
    out = next(outs)

    def stop():
        raise KeyboardInterrupt

    def second():
        with meanwhile(Staging, "keep", stop), pytest.raises(KeyboardInterrupt):
            tw.prepare(OTHER, out, toy)

    with meanwhile(Staging, "keep", second), meanwhile(Staging, "publish", stop), pytest.raises(KeyboardInterrupt):
        tw.prepare(OTHER, out, toy, max_length=2, overflow="truncate")
    tw.prepare(OTHER, out, toy)
    assert_holds(out, toy, OTHER)
