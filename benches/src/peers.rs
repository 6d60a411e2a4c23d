//! What the crate is compared with.

use std::num::NonZeroU32;
use std::sync::Mutex;

use atomic_limiter::{Clock, DefaultClock, Rate};
use governor::Quota;

/// Faster than any thread can ask.
pub const UNREACHED_RATE: Rate = Rate::per_second(1_000_000_000);
pub const EXHAUSTED_RATE: Rate = Rate::per_hour(1);

pub fn to_quota(rate: Rate) -> Quota {
    let count = NonZeroU32::new(rate.count() as u32).unwrap();
    Quota::with_period(rate.period() / count.get()).unwrap().allow_burst(count)
}

/// A token bucket under a mutex, on the crate's clock. An error holds the wait.
pub struct MutexBucket {
    full_at: Mutex<u64>,
    interval: u64,
    period: u64,
}

impl MutexBucket {
    pub fn new(rate: Rate) -> Self {
        let period = rate.period().as_nanos() as u64;
        Self { full_at: Mutex::new(0), interval: period / rate.count(), period }
    }

    #[inline]
    pub fn try_acquire(&self) -> Result<(), u64> {
        let mut full_at = self.full_at.lock().unwrap();
        let now = DefaultClock.now_nanos();
        let next = (*full_at).max(now) + self.interval;
        if next > now + self.period {
            return Err(next - now - self.period);
        }
        *full_at = next;
        Ok(())
    }
}

/// A ring of expiry times under a mutex, on the crate's clock.
pub struct MutexRing {
    ring: Mutex<(usize, Vec<u64>)>,
    period: u64,
}

impl MutexRing {
    pub fn new(rate: Rate) -> Self {
        Self {
            ring: Mutex::new((0, vec![0; rate.count() as usize])),
            period: rate.period().as_nanos() as u64,
        }
    }

    #[inline]
    pub fn try_acquire_n(&self, n: usize) -> Result<(), u64> {
        let (cursor, slots) = &mut *self.ring.lock().unwrap();
        let (now, length) = (DefaultClock.now_nanos(), slots.len());
        let wrap = |index: usize| if index >= length { index - length } else { index };
        let last = wrap(*cursor + n - 1);
        if slots[last] > now {
            return Err(slots[last] - now);
        }
        if last >= *cursor {
            slots[*cursor..=last].fill(now + self.period);
        } else {
            slots[*cursor..].fill(now + self.period);
            slots[..=last].fill(now + self.period);
        }
        *cursor = wrap(last + 1);
        Ok(())
    }
}
