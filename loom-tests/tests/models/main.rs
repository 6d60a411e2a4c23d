//! loom's models of the shipped source.

#[path = "../../../src/clock/anchor.rs"]
mod anchor;
mod clock;
mod harness;
mod keyed;
mod policies;
mod sharded;
mod untimed;
mod waiting;

/// What `anchor` imports.
mod sync {
    pub use loom::sync::atomic::AtomicU64;

    macro_rules! const_fn {
        ($(#[$attribute:meta])* $visibility:vis const fn $($rest:tt)*) => { $visibility fn $($rest)* };
    }
    pub(crate) use const_fn;
}
