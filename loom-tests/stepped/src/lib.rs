//! loom, with an `AtomicU64` that can hold a call before any one of its steps.

use std::cell::{Cell, RefCell};

pub use loom::{cell, lazy_static, model, thread};

#[doc(hidden)]
pub use loom::thread_local as loom_thread_local;

/// loom's macro, with the `const` syntax of `std`'s.
#[macro_export]
macro_rules! thread_local {
    (static $name:ident: $type:ty = const $value:block) => {
        $crate::loom_thread_local!(static $name: $type = $value);
    };
}

std::thread_local! {
    static STEPS: Cell<usize> = const { Cell::new(0) };
    static HOLD_AT: Cell<Option<usize>> = const { Cell::new(None) };
    static INTERLUDE: RefCell<Option<Box<dyn FnOnce()>>> = const { RefCell::new(None) };
}

/// Runs `call`, and `racing_calls` just before its atomic step number `step`. To `racing_calls`, that is
/// a thread suspended there. Returns `None` if `call` had fewer steps.
pub fn hold_before<T>(
    step: usize,
    racing_calls: impl FnOnce() + 'static,
    call: impl FnOnce() -> T,
) -> Option<T> {
    STEPS.set(0);
    HOLD_AT.set(Some(step));
    INTERLUDE.set(Some(Box::new(racing_calls)));
    let result = call();
    HOLD_AT.set(None);
    INTERLUDE.take().is_none().then_some(result)
}

/// Ends the `racing_calls` of a held call, and holds it for these too, `step_count` steps later.
pub fn hold_again(step_count: usize, racing_calls: impl FnOnce() + 'static) {
    HOLD_AT.set(Some(STEPS.get() + step_count));
    INTERLUDE.set(Some(Box::new(racing_calls)));
}

fn count_step() {
    let Some(hold_at) = HOLD_AT.get() else { return };
    let step = STEPS.replace(STEPS.get() + 1);
    assert!(step < 2_000, "a call is waiting for the one that is held");
    if step == hold_at {
        INTERLUDE.take().expect("set with the step")();
    }
}

pub mod sync {
    use std::sync::OnceLock;
    use std::sync::atomic::Ordering::{AcqRel, Acquire};

    pub use loom::sync::{Mutex, MutexGuard, RwLock, RwLockReadGuard};

    /// Stands in for `once_cell::race::OnceBox`, with the orderings that it documents.
    pub struct OnceBox<T> {
        is_set: atomic::AtomicU64,
        value: OnceLock<Box<T>>,
    }

    impl<T> OnceBox<T> {
        #[allow(clippy::new_without_default)]
        pub fn new() -> Self {
            Self { is_set: atomic::AtomicU64::new(0), value: OnceLock::new() }
        }

        pub fn get(&self) -> Option<&T> {
            (self.is_set.load(Acquire) == 1)
                .then(|| &**self.value.get().expect("it is stored before the next step"))
        }

        pub fn get_or_init(&self, create: impl FnOnce() -> Box<T>) -> &T {
            self.get().unwrap_or_else(|| {
                let value = create();
                // loom switches threads only before an atomic step, so these two are one.
                let _ = self.is_set.compare_exchange(0, 1, AcqRel, Acquire);
                self.value.get_or_init(|| value)
            })
        }
    }

    pub mod atomic {
        use std::sync::atomic::Ordering;

        pub use loom::sync::atomic::AtomicPtr;

        #[derive(Debug)]
        pub struct AtomicU64(loom::sync::atomic::AtomicU64);

        macro_rules! stepped {
            ($($name:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {$(
                #[track_caller]
                pub fn $name(&self, $($argument: $type),*) -> $output {
                    crate::count_step();
                    self.0.$name($($argument),*)
                }
            )*};
        }

        impl AtomicU64 {
            pub fn new(value: u64) -> Self {
                Self(loom::sync::atomic::AtomicU64::new(value))
            }

            stepped! {
                load(order: Ordering) -> u64;
                store(value: u64, order: Ordering) -> ();
                fetch_add(value: u64, order: Ordering) -> u64;
                fetch_sub(value: u64, order: Ordering) -> u64;
                swap(value: u64, order: Ordering) -> u64;
                fetch_update(success: Ordering, failure: Ordering, change: impl FnMut(u64) -> Option<u64>) -> Result<u64, u64>;
                fetch_or(value: u64, order: Ordering) -> u64;
                fetch_max(value: u64, order: Ordering) -> u64;
                compare_exchange(old: u64, new: u64, success: Ordering, failure: Ordering) -> Result<u64, u64>;
            }
        }
    }
}
