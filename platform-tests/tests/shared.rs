//! The core, keyed and threaded tests of `tests/it`.

#[path = "../../tests/it/support/mod.rs"]
mod support;

#[path = "../../tests/it/any_policy.rs"]
mod any_policy;
#[path = "../../tests/it/guarantees.rs"]
mod guarantees;
#[path = "../../tests/it/guava.rs"]
mod guava;
#[path = "../../tests/it/keyed.rs"]
mod keyed;
#[path = "../../tests/it/keyed_changes.rs"]
mod keyed_changes;
#[path = "../../tests/it/multi.rs"]
mod multi;
#[path = "../../tests/it/reference/mod.rs"]
mod reference;
#[path = "../../tests/it/reset.rs"]
mod reset;
#[path = "../../tests/it/settlement.rs"]
mod settlement;
#[path = "../../tests/it/sharded.rs"]
mod sharded;
#[path = "../../tests/it/threads.rs"]
mod threads;
#[path = "../../tests/it/untimed.rs"]
mod untimed;
#[path = "../../tests/it/window_changes.rs"]
mod window_changes;
