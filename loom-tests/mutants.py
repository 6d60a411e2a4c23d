#!/usr/bin/env python3
"""Breaks a copy of the source in one way at a time, and expects the models to catch each.

With arguments, only the mutants whose descriptions contain one of them run.
"""

import os
import pathlib
import shutil
import signal
import subprocess
import sys
from typing import NamedTuple

ROOT = pathlib.Path(__file__).resolve().parent.parent
COPY = ROOT / "target" / "mutants"
MODELS = "loom-tests/tests/models"


class Mutant(NamedTuple):
    description: str
    model_filter: str
    file: str
    original: str
    replacement: str


MUTANTS = [
    Mutant("a store for the swap", "racing_acquires", "state.rs",
           "self.state.0.compare_exchange(self.loaded, next, AcqRel, Relaxed)",
           "Ok::<(), ()>(self.state.0.store(next, core::sync::atomic::Ordering::Release))"),
    Mutant("a relaxed load of the word", "ring_", "state.rs", "self.0.load(Acquire)", "self.0.load(Relaxed)"),
    Mutant("a migration that reads the word before retiring it", "no_decision_mixes", "state.rs",
           "self.0.fetch_or(RETIRED, AcqRel) & !RETIRED",
           "(self.0.load(Acquire) & !RETIRED, self.0.fetch_or(RETIRED, AcqRel)).0"),
    Mutant("a word that is retired before its plan is published", "no_decision_mixes", "store/migration.rs",
           "let policy = *policy.unwrap_or", "current.word.retire_state(); let policy = *policy.unwrap_or"),
    Mutant("an eviction that does not retire the word", "keyed::bucket_eviction", "state.rs",
           "self.compare_and_swap(self.value | RETIRED)", "self.compare_and_swap(self.value)"),
    Mutant("a refusal on a timestamp from before the load", "early_timestamp", "algorithm/retry.rs",
           "Ok(Err(_)) if early_timestamp.is_some() =>", "Ok(Err(_)) if false =>"),
    Mutant("a batch that only its sealer writes", "suspended_thread", "algorithm/sliding_log/pool.rs",
           "observed.swap_state(observed.get_value() & !OPEN)?;",
           "observed.swap_state(observed.get_value() & !OPEN)?; } else { return Ok(self.head.load(Acquire));"),
    Mutant("a late write of an entry that is not harmless", "ring_wraps", "algorithm/sliding_log/pool.rs",
           "entry.total.fetch_max(", "entry.total.store("),
    Mutant("an entry that is based on a raised total", "window_refund_in_place", "algorithm/sliding_log/pool.rs",
           "if self.head.load(Relaxed) != head", "if false"),
    Mutant("a lower Unix offset that comes without its floor", "never_see_unix_time", "clock/wall.rs",
           "compare_exchange(previous, measured, Release, Relaxed)", "compare_exchange(previous, measured, Relaxed, Relaxed)"),
    Mutant("a copy of a pool that keeps overwritten batches", "window_copy", "algorithm/sliding_log/saved.rs",
           "(self.load_snapshot(0).get_base() + 1)", "(snapshot.get_base() + 1)"),
    Mutant("an allowance beyond the room that was found", "allowance", "algorithm/sliding_log/allowance.rs",
           "(permits..=spare_permits)", "(permits..=spare_permits + 1)"),
    Mutant("a late expansion that is not harmless", "compact_warm_up", "algorithm/warm_up/period.rs",
           ".time.fetch_max(period.start, AcqRel)", ".time.store(period.start, core::sync::atomic::Ordering::Release)"),
    Mutant("a refund that ignores earlier refunds", "recurring_word", "algorithm/ledger.rs",
           "let ends_at_word = arrival_time.saturating_sub(end) < gcra.scale.interval;", "let ends_at_word = true;"),
    Mutant("untimed grants that are charged as of their block's opening", "untimed::racing", "algorithm/block.rs",
           "gcra.get_position(now) + used", "gcra.get_position(now) + used * 0"),
    Mutant("a block that a refund leaves open", "untimed::refund", "algorithm/block.rs",
           "self.state.floor.fetch_max(word, Relaxed);", "let _ = word;"),
    Mutant("a block that is timed by a timestamp from before the load", "untimed::retry", "algorithm/retry.rs",
           ".filter(|_| open_block.is_none())", ""),
    Mutant("a tuple that is not rolled back", "tuple_errs", "store/multi.rs",
           "in (0..index).rev()", "in (0..0).rev()"),
    Mutant("an identity that is stored, not swapped", "racing_first_calls", "store/mod.rs",
           "self.state_id.compare_exchange(0, state_id, Relaxed, Relaxed).err().unwrap_or(state_id)",
           "(self.state_id.store(state_id, Relaxed), state_id).1"),
    Mutant("a joint head that an older waiter cannot displace", "waiting::joint_waiters", "wait/queue/advance.rs",
           "count_permits_ahead(ticket) == 0 {", "count_permits_ahead(ticket) == 0 || is_joint {"),
    Mutant("a joint waiter that keeps a part after losing another", "waiting::joint_waiter_racing_pause", "wait/joint.rs",
           "part.store.refund_grant(grant)", "grant.get_permits()"),
    Mutant("a cancelled joint waiter that stays in its queues", "waiting::joint_waiter_racing_cancel", "wait/joint.rs",
           "if self.is_registered {", "if self.is_registered && self.is_absent() {"),
    Mutant("a fast path that reopens under a server's status", "waiting::server_status", "store/mod.rs",
           "if self.server.is_set() {\n            self.close", "if false {\n            self.close"),
    Mutant("a relaxed store of the anchor", "clock::", "clock/anchor.rs",
           "self.valid_until.store(next_bound, Release)", "self.valid_until.store(next_bound, Relaxed)"),
    Mutant("a clock that ignores its floor", "clock::", "clock/anchor.rs",
           "self.floor.fetch_max(now, Relaxed).max(now)", "trusted.min(now)"),
    Mutant("an entry that is evicted although it was charged meanwhile", "keyed::window_eviction", "keyed/entry.rs",
           "evicted_count == P::COUNT && is_evictable(&debts)", "evicted_count == P::COUNT"),
    Mutant("a demotion that does not retire the entry's last word", "keyed::demotion", "store/member.rs",
           "observed.retire_if_unchanged()", "Ok::<(), UpdateError>(())"),
    Mutant("a settlement on a copy that overwrites a racing grant", "keyed::inline_settlement", "keyed/lookup.rs",
           "observed.swap_state(copy.take_word(now).ok_or(UpdateError::NeedsLedger)?)?;",
           "table.slots.get_word(index).restore_state(copy.take_word(now).ok_or(UpdateError::NeedsLedger)?);"),
    Mutant("a grown window that is copied while it still grants", "keyed::window_growth", "store/migration.rs",
           "let word = newest.word.retire_state();", "let word = newest.word.load_state().ok()?.get_value();"),
    Mutant("a hazard that is not checked against the cell again", "keyed::growth", "keyed/memory.rs",
           "NonNull::new(cell.load(Acquire)).filter(", "NonNull::new(address as *mut T).filter("),
    Mutant("a table that is freed under a reader's hazard", "keyed::growth", "keyed/memory.rs",
           "replaced.retain(is_in_use);", "replaced.clear();"),
    Mutant("a table pointer that is published relaxed", "keyed::growth", "keyed/memory.rs",
           "self.cells[index].swap(pointer, AcqRel)", "self.cells[index].swap(pointer, Relaxed)"),
]


def start_cargo_test(*arguments: str) -> subprocess.Popen[str]:
    command = ["cargo", "test", "-p", "loom-tests", "--test", "models", *arguments]
    environment = os.environ | {"RUST_BACKTRACE": "0"}
    return subprocess.Popen(command, cwd=COPY, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True)


def has_failing_model(model_filter: str) -> bool:
    """Stops at the first failure, since the models that pass take the longest."""
    with start_cargo_test(model_filter) as run:
        for line in run.stdout or []:
            assert "overflowed its stack" not in line, "the model would fail without the mutant too"
            if line.rstrip().endswith("... FAILED"):
                os.killpg(run.pid, signal.SIGKILL)
                return True
    return run.returncode != 0


def select_models(model_filter: str) -> None:
    """Empties the files that have no model for the filter, since building them is most of a mutant's time."""
    module, _, name = model_filter.rpartition("::")
    for original in (ROOT / MODELS).glob("*.rs"):
        text = original.read_text()
        is_needed = original.stem in ("main", "harness") or (original.stem == module if module else name in text)
        (COPY / MODELS / original.name).write_text(text if is_needed else "")


def is_caught(mutant: Mutant) -> bool:
    path = COPY / "src" / mutant.file
    source = path.read_text()
    assert source.count(mutant.original) == 1, f"{mutant.file} must contain {mutant.original!r} once"
    path.write_text(source.replace(mutant.original, mutant.replacement))
    select_models(mutant.model_filter)
    build = start_cargo_test("--no-run")
    build_output, _ = build.communicate()
    assert build.returncode == 0, build_output
    was_caught = has_failing_model(mutant.model_filter)
    path.write_text(source)
    return was_caught


def main() -> int:
    shutil.rmtree(COPY / "src", ignore_errors=True)
    shutil.copytree(ROOT, COPY, dirs_exist_ok=True, ignore=shutil.ignore_patterns("target", ".git", "fuzz"))
    survivor_count = 0
    for mutant in MUTANTS:
        if any(text in mutant.description for text in sys.argv[1:] or [""]):
            was_caught = is_caught(mutant)
            survivor_count += not was_caught
            print("caught:  " if was_caught else "SURVIVED:", mutant.description, flush=True)
    return survivor_count


sys.exit(main())
