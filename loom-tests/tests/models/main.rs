//! loom's models of the shipped source.

#[path = "../../../src/clock/anchor.rs"]
mod anchor;
mod clock;
mod harness;
mod keyed;
mod policies;
mod sharded;
mod snapshots;
mod untimed;
mod waiting;
#[path = "../../../src/clock/wall.rs"]
#[allow(dead_code)]
mod wall;

/// What `anchor` and `wall` import.
mod sync {
    pub use loom::sync::atomic::AtomicU64;

    macro_rules! const_fn {
        ($(#[$attribute:meta])* $visibility:vis const fn $($rest:tt)*) => { $visibility fn $($rest)* };
    }
    pub(crate) use const_fn;
}
