//! What the crate is compared with.

use std::collections::VecDeque;
use std::num::NonZeroU32;
use std::sync::Mutex;

use atomic_limiter::{Clock, DefaultClock, Rate, TokenBucket};
use governor::Quota;

/// Faster than any thread can ask.
pub const UNREACHED_RATE: Rate = Rate::per_second(1_000_000_000);
pub const EXHAUSTED_RATE: Rate = Rate::per_hour(1);

/// A bucket whose burst outlasts a benchmark, so that it grants at any rate.
pub const fn create_deep_bucket(per_second: u64) -> TokenBucket {
    TokenBucket::new(Rate::per_second(per_second)).with_burst(4_000_000_000)
}

/// With untimed grants, and too slow for them.
pub const FAST_BUCKET: TokenBucket = TokenBucket::new(UNREACHED_RATE);
pub const SLOW_BUCKET: TokenBucket = create_deep_bucket(1_000);

pub fn create_governor(policy: TokenBucket) -> governor::DefaultDirectRateLimiter {
    let burst = NonZeroU32::new(policy.get_burst() as u32).unwrap();
    governor::RateLimiter::direct(to_quota(policy.get_rate()).allow_burst(burst))
}

pub fn to_quota(rate: Rate) -> Quota {
    let count = NonZeroU32::new(rate.count() as u32).unwrap();
    Quota::with_period(rate.period() / count.get()).unwrap().allow_burst(count)
}

/// A token bucket under a mutex, on the crate's clock. An error holds the wait.
pub struct MutexBucket {
    full_at: Mutex<u64>,
    interval: u64,
    refill_time: u64,
}

impl MutexBucket {
    pub fn new(policy: TokenBucket) -> Self {
        let interval = policy.get_rate().period().as_nanos() as u64 / policy.get_rate().count();
        Self { full_at: Mutex::new(0), interval, refill_time: interval * policy.get_burst() }
    }

    #[inline]
    pub fn try_acquire(&self) -> Result<(), u64> {
        let mut full_at = self.full_at.lock().unwrap();
        let now = DefaultClock.now_nanos();
        let next = (*full_at).max(now) + self.interval;
        if next > now + self.refill_time {
            return Err(next - now - self.refill_time);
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

/// A queue of each request's expiry time and permits under a mutex, on the crate's clock.
pub struct MutexLog {
    /// With the permits in it.
    log: Mutex<(u64, VecDeque<(u64, u64)>)>,
    count: u64,
    period: u64,
}

impl MutexLog {
    pub fn new(rate: Rate) -> Self {
        Self { log: Mutex::default(), count: rate.count(), period: rate.period().as_nanos() as u64 }
    }

    /// A refusal has the wait for the oldest request only.
    #[inline]
    pub fn try_acquire_n(&self, n: u64) -> Result<(), u64> {
        let (used_permits, log) = &mut *self.log.lock().unwrap();
        let now = DefaultClock.now_nanos();
        while let Some(&(expires_at, permits)) = log.front() {
            if expires_at > now && *used_permits + n > self.count {
                return Err(expires_at - now);
            } else if expires_at > now {
                break;
            }
            *used_permits -= permits;
            log.pop_front();
        }
        *used_permits += n;
        log.push_back((now + self.period, n));
        Ok(())
    }
}
