//! What a decision returns.

use core::{fmt, num::NonZeroU64, time::Duration};

/// A duration in nanoseconds; 584 years stands for anything longer.
#[inline]
pub(crate) const fn to_nanos(duration: Duration) -> u64 {
    let nanos = duration.as_nanos();
    if nanos > u64::MAX as u128 { u64::MAX } else { nanos as u64 }
}

/// The time, or the wait, of something that will not happen.
pub(crate) const NEVER: u64 = u64::MAX;

/// Set in a bucket's `Grant::due` when it holds a position in place of a time.
pub(crate) const UNTIMED: u64 = 1 << 63;

/// A receipt says how many permits were still unused at a grant, rounded up. Settlement needs it.
pub(crate) const RECEIPT_BITS: u32 = 31;

/// The receipt that promises least: the limit may have been entirely unused.
pub(crate) const UNKNOWN_RECEIPT: u32 = (1 << RECEIPT_BITS) - 1;

/// Set in `Grant::amount` when it holds a receipt above a 32-bit count of permits.
const HAS_RECEIPT: NonZeroU64 = NonZeroU64::new(1 << 63).unwrap();

/// Permits that were granted. Dropping it keeps them spent; `settle_grant` and `refund` adjust
/// the charge.
///
/// ```
/// use atomic_limiter::{LeakyBucket, Limiter, ManualClock, Rate};
/// use std::time::Duration;
///
/// let limiter = Limiter::with_clock(LeakyBucket::new(Rate::per_second(10)), ManualClock::new());
/// assert_eq!(limiter.try_acquire()?.delay(), Duration::ZERO);
/// assert_eq!(limiter.reserve(1, Duration::MAX)?.delay(), Duration::from_millis(100));
/// assert_eq!(limiter.reserve(3, Duration::MAX)?.get_permits(), 3);
/// # Ok::<(), atomic_limiter::Denied>(())
/// ```
#[derive(PartialEq, Eq)]
pub struct Grant {
    /// The charged state's ID plus its settlement sequence number, wrapping.
    pub(crate) stamp: u64,
    /// When the permits fall due, on the store's timeline, unless [`UNTIMED`] is set.
    pub(crate) due: u64,
    /// Nanoseconds from the start of the call until `due`.
    pub(crate) delay: u64,
    amount: NonZeroU64,
}

const _: () = assert!(size_of::<Result<Grant, Denied>>() <= 32);

impl Grant {
    /// A placeholder, which belongs to no limiter.
    pub(crate) const EMPTY: Self = Self { stamp: 0, due: 0, delay: 0, amount: HAS_RECEIPT };

    #[inline(always)]
    pub(crate) fn new(stamp: u64, due: u64, delay: u64, permits: u64, receipt: u32) -> Self {
        debug_assert!(receipt <= UNKNOWN_RECEIPT);
        let amount = match NonZeroU64::new(permits.min(HAS_RECEIPT.get() - 1)) {
            Some(permits) if permits.get() > u64::from(u32::MAX) => permits,
            _ => HAS_RECEIPT | (u64::from(receipt) << 32 | permits),
        };
        Self { stamp, due, delay, amount }
    }

    /// Moves `permits` of this grant's to a new one. It is inlined, since a call would keep a joint
    /// request's limiters in memory, and its calls on them virtual.
    #[cfg(feature = "std")]
    #[inline(always)]
    pub(crate) fn split_off(&mut self, permits: u64) -> Self {
        let (Self { stamp, due, delay, .. }, receipt) = (&*self, self.get_receipt());
        let part = Self::new(*stamp, *due, *delay, permits, receipt);
        *self = Self::new(*stamp, *due, *delay, self.get_permits() - permits, receipt);
        part
    }

    /// Only one of the two may be settled.
    #[inline(always)]
    pub(crate) fn duplicate(&self) -> Self {
        Self { ..*self }
    }

    /// How many permits were granted. [`Grant`] has an example.
    #[inline]
    pub fn get_permits(&self) -> u64 {
        let amount = self.amount.get();
        if self.amount >= HAS_RECEIPT { u64::from(amount as u32) } else { amount }
    }

    #[inline]
    pub(crate) fn get_receipt(&self) -> u32 {
        let receipt = (self.amount.get() >> 32) as u32 & UNKNOWN_RECEIPT;
        if self.amount >= HAS_RECEIPT { receipt } else { UNKNOWN_RECEIPT }
    }

    /// The time from the call until the permits fall due. [`Grant`] has an example.
    ///
    /// After `reserve`, the caller still owes this wait. After `acquire` and `acquire_blocking`
    /// it has already passed. After `try_acquire` it is zero.
    #[inline]
    pub fn delay(&self) -> Duration {
        Duration::from_nanos(self.delay)
    }
}

impl fmt::Debug for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Grant")
            .field("permits", &self.get_permits())
            .field("delay", &self.delay())
            .finish()
    }
}

/// How much of a limit is left. For a tuple, `limit` and `remaining` are those of the member with
/// the fewest permits.
///
/// ```
/// use atomic_limiter::{Limiter, ManualClock, Rate, Status, TokenBucket};
/// use std::time::Duration;
///
/// let limiter = Limiter::with_clock(TokenBucket::new(Rate::per_minute(60)), ManualClock::new());
/// limiter.try_acquire_n(15)?;
/// let reset_after = Duration::from_secs(15);
/// assert_eq!(limiter.get_status(), Status { limit: 60, remaining: 45, reset_after });
/// # Ok::<(), atomic_limiter::Denied>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Status {
    /// What `remaining` is when the limit is unused: a bucket's burst, or a window's count.
    pub limit: u64,
    /// How many single requests would be granted now.
    pub remaining: u64,
    /// The time until the limit is as good as unused, if nothing more is granted.
    pub reset_after: Duration,
}

/// What a server reports of one of its limits, for `apply_server_status`.
#[cfg(feature = "std")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ServerStatus {
    /// What `remaining` is after a reset, or 0 if that is not known.
    pub limit: u64,
    /// What was left after the request.
    pub remaining: u64,
    /// The time until all of `limit` is there again.
    pub reset_after: Duration,
    /// Whether permits return evenly until then, as in a token bucket, and not all at once.
    pub is_refilling: bool,
}

#[cfg(feature = "std")]
impl From<Status> for ServerStatus {
    fn from(Status { limit, remaining, reset_after }: Status) -> Self {
        Self { limit, remaining, reset_after, is_refilling: false }
    }
}

/// A refusal. Nothing was charged.
///
/// ```
/// use atomic_limiter::{Limiter, ManualClock, Rate, TokenBucket};
/// use std::time::Duration;
///
/// let limiter = Limiter::with_clock(TokenBucket::new(Rate::per_second(2)), ManualClock::new());
/// assert!(limiter.try_acquire_n(2).is_ok());
/// assert_eq!(limiter.try_acquire().unwrap_err().retry_after(), Some(Duration::from_millis(500)));
/// assert_eq!(limiter.try_acquire_n(3).unwrap_err().retry_after(), None);
/// ```
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Denied {
    pub(crate) wait: u64,
}

impl Denied {
    pub(crate) const FOREVER: Self = Self { wait: NEVER };

    /// How long until the permits are there, if nobody else takes them.
    /// `None` means that this request can never fit. [`Denied`] has an example.
    #[inline]
    pub fn retry_after(&self) -> Option<Duration> {
        (self.wait != NEVER).then(|| Duration::from_nanos(self.wait))
    }
}

impl fmt::Debug for Denied {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Denied").field("retry_after", &self.retry_after()).finish()
    }
}

impl fmt::Display for Denied {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.retry_after() {
            Some(wait) => write!(f, "rate limit reached; retry after {wait:?}"),
            None => f.write_str("the request is larger than the rate limit can ever grant"),
        }
    }
}

impl core::error::Error for Denied {}

/// One member's part of a grant's receipt, in its `bits` bits, rounded up to full precision.
pub(crate) const fn unpack_member_receipt(receipt: u32, index: usize, bits: u32) -> u32 {
    let dropped_bits = RECEIPT_BITS - bits;
    (receipt >> (bits * index as u32) << dropped_bits | ((1 << dropped_bits) - 1)) & UNKNOWN_RECEIPT
}
