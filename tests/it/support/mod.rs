pub mod hook_clock;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use atomic_limiter::{Clock, Denied, Grant, Limiter, ManualClock, Policy};

pub const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub fn create_limiter<P: Policy>(policy: P) -> (Limiter<P, ManualClock>, ManualClock) {
    let clock = ManualClock::new();
    (Limiter::with_clock(policy, clock.clone()), clock)
}

pub fn is_fixed_window<P: Policy>() -> bool {
    std::any::TypeId::of::<P>() == std::any::TypeId::of::<atomic_limiter::FixedWindow>()
}

/// Calls a generic function with every kind of policy at `$rate`.
macro_rules! for_each_policy {
    ($rate:expr, $check:ident) => {{
        use atomic_limiter::*;
        $check(TokenBucket::new($rate));
        $check(SlidingWindow::new($rate));
        $check(FixedWindow::new($rate));
        $check(LeakyBucket::new($rate));
        $check(SmoothBursty::new($rate));
        $check(SmoothWarmingUp::new($rate, std::time::Duration::from_secs(2)));
        $check(AnyPolicy::from(TokenBucket::new($rate)));
        $check((
            AnyPolicy::from(SlidingWindow::new($rate)),
            AnyPolicy::from(TokenBucket::new($rate)),
        ));
        $check((TokenBucket::new($rate), SlidingWindow::new($rate), LeakyBucket::new($rate)));
    }};
}
pub(crate) use for_each_policy;

/// A clock that can be set to anything.
#[derive(Default)]
pub struct SettableClock(pub AtomicU64);

impl Clock for SettableClock {
    fn now_nanos(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// A future that is polled only when it has been woken, so that a lost wake-up shows.
pub struct Task<'a, T = Result<Grant, Denied>> {
    future: Pin<Box<dyn Future<Output = T> + Send + 'a>>,
    woken: Arc<WakeFlag>,
    pub result: Option<T>,
}

struct WakeFlag(AtomicBool);

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

impl<'a, T> Task<'a, T> {
    pub fn spawn_task(future: impl Future<Output = T> + Send + 'a) -> Self {
        let mut task =
            Self { future: Box::pin(future), woken: Arc::new(WakeFlag(true.into())), result: None };
        task.poll_if_woken();
        task
    }

    pub fn poll_if_woken(&mut self) -> bool {
        let woken = self.result.is_none() && self.woken.0.swap(false, Relaxed);
        if woken
            && let Poll::Ready(result) = self
                .future
                .as_mut()
                .poll(&mut Context::from_waker(&Waker::from(self.woken.clone())))
        {
            self.result = Some(result);
        }
        woken
    }
}

/// Runs the tasks, last first, until none is awake, and returns how many have been granted.
pub fn run_tasks(tasks: &mut [Task<'_>]) -> usize {
    while tasks.iter_mut().rev().map(|task| usize::from(task.poll_if_woken())).sum::<usize>() > 0 {}
    tasks.iter().filter(|task| matches!(task.result, Some(Ok(_)))).count()
}

thread_local! {
    /// This thread's allocations, and the bytes that it holds.
    pub static HEAP: Cell<(u64, isize)> = const { Cell::new((0, 0)) };
}

struct CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

// SAFETY: both calls are passed to the system allocator unchanged.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP.set((HEAP.get().0 + 1, HEAP.get().1 + layout.size() as isize));
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP.set((HEAP.get().0, HEAP.get().1 - layout.size() as isize));
        unsafe { System.dealloc(pointer, layout) }
    }
}
