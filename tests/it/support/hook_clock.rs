//! A manual clock that runs a racing call at a chosen reading.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use atomic_limiter::{Clock, Timer};

pub const SECOND: u64 = 1_000_000_000;

type Hook = (usize, Box<dyn FnOnce() + Send>);

/// Runs a hook between sampling the time and returning it.
#[derive(Clone, Default)]
pub struct HookClock(Arc<AtomicU64>, Arc<Mutex<Option<Hook>>>);

impl HookClock {
    pub fn advance_nanos(&self, nanos: u64) {
        self.0.fetch_add(nanos, SeqCst);
    }

    pub fn set_hook(&self, skipped_read_count: usize, hook: impl FnOnce() + Send + 'static) {
        *self.1.lock().unwrap() = Some((skipped_read_count, Box::new(hook)));
    }
}

impl Clock for HookClock {
    fn now_nanos(&self) -> u64 {
        let now = self.0.load(SeqCst);
        let hook = self.1.lock().unwrap().take();
        match hook {
            Some((0, hook)) => hook(),
            Some((count, hook)) => *self.1.lock().unwrap() = Some((count - 1, hook)),
            None => {}
        }
        now
    }
}

impl Timer for HookClock {
    async fn sleep_until(&self, time: u64) {
        std::future::poll_fn(|_| {
            if self.0.load(SeqCst) >= time { Poll::Ready(()) } else { Poll::Pending }
        })
        .await
    }
}

pub fn poll_once<F: Future>(future: std::pin::Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}
