//! One limit, with its state inline.

use core::fmt;

use crossbeam_utils::CachePadded;

use super::implement_limiter_methods;
use super::limit::Limit;
use crate::algorithm::gcra::MAX_BLOCK_NANOS;
use crate::algorithm::{Origin, QuotaStatus, Request};
use crate::clock::{Clock, DefaultClock, Timeline};
use crate::outcome::{Denied, Grant, NEVER};
use crate::policy::{ConstPolicy, Policy};
use crate::state::Retired;
use crate::store::{Adjustment, Attempt, MemberStore, Probe, ReadTime, Store, create_state_id};
use crate::sync::const_fn;
#[cfg(feature = "std")]
use crate::wait::queue::WaitQueue;
#[cfg(all(feature = "serde", feature = "std"))]
use crate::{
    error::ConfigError,
    snapshot::{self, SavedLimit, SavedLimiter, Snapshot, SnapshotOrigin, format::Envelope},
    sync::UnorderedU64,
};

const NEVER_EVICTED: &str = "only a key's store is evicted";

/// One rate limit, shared by reference between any number of threads.
///
/// Decisions take no lock and allocate nothing. A limiter orders its own
/// decisions and nothing else: do not use it to publish data between threads.
///
/// ```
/// use atomic_limiter::{Limiter, Rate, SlidingWindow};
///
/// let limiter = Limiter::new(SlidingWindow::new(Rate::per_minute(2)));
/// std::thread::scope(|scope| {
///     scope.spawn(|| assert!(limiter.try_acquire().is_ok()));
///     scope.spawn(|| assert!(limiter.try_acquire().is_ok()));
/// });
/// assert!(limiter.try_acquire().is_err());
/// ```
pub struct Limiter<P: Policy, C = DefaultClock> {
    store: CachePadded<Store<P>>,
    timeline: Timeline<C>,
    #[cfg(feature = "std")]
    queue: WaitQueue,
    #[cfg(all(feature = "serde", feature = "std"))]
    last_restored: UnorderedU64,
}

#[cfg(feature = "std")]
impl<P: Policy> Limiter<P> {
    /// A limiter on the [`DefaultClock`].
    #[inline]
    pub fn new(policy: P) -> Self {
        Self::with_clock(policy, DefaultClock)
    }
}

impl<P: ConstPolicy> Limiter<P> {
    const_fn! {
        /// A limiter for a `static`, on the [`DefaultClock`].
        ///
        /// ```
        /// use atomic_limiter::{Limiter, Rate, TokenBucket};
        ///
        /// static LOG: Limiter<TokenBucket> = Limiter::const_new(TokenBucket::new(Rate::per_second(10)));
        ///
        /// if LOG.try_acquire().is_ok() {
        ///     eprintln!("the disk is nearly full");
        /// }
        /// ```
        pub const fn const_new(policy: P) -> Self {
            Self::const_with_clock(policy, DefaultClock)
        }
    }
}

impl<P: ConstPolicy, C> Limiter<P, C> {
    const_fn! {
        /// A limiter for a `static`, on a clock that starts near 0. Its 25 years of range count
        /// from there.
        ///
        /// ```
        /// use atomic_limiter::{Limiter, Rate, StdClock, TokenBucket};
        ///
        /// static LOG: Limiter<TokenBucket, StdClock> =
        ///     Limiter::const_with_clock(TokenBucket::new(Rate::per_second(10)), StdClock);
        /// ```
        pub const fn const_with_clock(policy: P, clock: C) -> Self {
            let members = (MemberStore::from_state(policy, 0, (), true),);
            Self::from_store(Store::new(members, 0, 0), Timeline::from_zero(clock))
        }
    }
}

impl<P: Policy, C> Limiter<P, C> {
    const_fn! {
        #[inline]
        const fn from_store(store: Store<P>, timeline: Timeline<C>) -> Self {
            Self {
                store: CachePadded::new(store),
                timeline,
                #[cfg(feature = "std")]
                queue: WaitQueue::new(),
                #[cfg(all(feature = "serde", feature = "std"))]
                last_restored: UnorderedU64::new(0),
            }
        }
    }
}

impl<P: Policy, C: Clock> Limiter<P, C> {
    /// A limiter on the given clock. [`ManualClock`](crate::ManualClock) has an example.
    #[inline]
    pub fn with_clock(policy: P, clock: C) -> Self {
        let (timeline, now) = Timeline::start_now(clock);
        let members = policy.bind_timeline(&timeline).create_members(now, |_| Origin::Limiter);
        Self::from_store(Store::new(members, create_state_id(), 0), timeline)
    }

    implement_limiter_methods!(self, receiver: [&], bounds: []);

    /// It takes scalars, so that the fast path need not build a request in memory.
    #[inline(never)]
    fn retry_request(&self, permits: u64, had_conflict: bool) -> Result<Grant, Denied> {
        self.try_reserve(Request::retry(permits, had_conflict))
    }

    #[inline(always)]
    fn has_blocks(&self) -> bool {
        P::COUNT == 1 && self.timeline.get_resolution() >= MAX_BLOCK_NANOS
    }

    #[inline]
    fn read_store<T>(&self, read: impl Fn(&Store<P>, ReadTime) -> Result<T, Retired>) -> T {
        read(&self.store, &self.timeline.get_reader()).expect(NEVER_EVICTED)
    }
}

impl<P: Policy, C: Clock> Limit for Limiter<P, C> {
    #[inline(always)]
    fn try_acquire_now(&self, permits: u64, as_of: Option<u64>) -> Result<Grant, Denied> {
        let has_blocks = self.has_blocks();
        let attempt = match as_of {
            None => self.store.attempt_request(permits, has_blocks, self.timeline.get_reader()),
            Some(now) => self.store.attempt_request(permits, has_blocks, move || now),
        };
        let had_conflict = match attempt {
            Attempt::Granted(grant) => return Ok(grant),
            Attempt::Refused(denied) => return Err(denied),
            attempt => matches!(attempt, Attempt::Conflict),
        };
        // Rebuilt, so that the results above need not share the call's memory.
        #[allow(clippy::needless_question_mark)]
        Ok(self.retry_request(permits, had_conflict)?)
    }

    #[inline]
    fn try_reserve(&self, request: Request) -> Result<Grant, Denied> {
        let request = Request { opens_blocks: self.has_blocks(), ..request };
        let mut grant = self.read_store(|store, time| store.try_reserve(request, time))?;
        if request.opens_blocks && grant.delay > request.max_wait {
            self.timeline.block_until(grant.due - request.max_wait);
            grant.delay = request.max_wait;
        }
        Ok(grant)
    }

    #[inline(always)]
    fn probe_request(&self, permits: u64, max_wait: u64) -> Probe {
        if self.has_blocks() && self.store.fits_now(permits, None) {
            return Probe::ready(NEVER);
        }
        let request = Request::new(permits, max_wait);
        self.store.probe_request(&request, true, self.timeline.get_reader()).expect(NEVER_EVICTED)
    }

    fn adjust_limit(&self, adjustment: Adjustment) -> bool {
        self.read_store(|store, time| store.apply_adjustment(adjustment, time))
    }

    #[inline]
    fn get_quota(&self) -> QuotaStatus {
        self.read_store(Store::get_status)
    }

    #[inline]
    fn get_state_id(&self) -> u64 {
        self.store.get_state_id()
    }
}

#[cfg(feature = "std")]
impl<P: Policy, C: Clock> Limiter<P, C> {
    fn replace_policy(&self, policy: &P) {
        if self.has_blocks() {
            // The new policy would take longer than a block to earn an overcharge back.
            let deadline =
                self.read_store(|store, time| store.get_first_member().close_block(time));
            self.timeline.block_until(deadline);
        }
        self.read_store(|store, time| {
            store.set_policy(&policy.bind_timeline(&self.timeline), time)
        });
    }
}

#[cfg(all(feature = "serde", feature = "std"))]
impl<P: Policy, C: Clock> Limiter<P, C> {
    /// Copies the limiter's state, while decisions go on.
    #[must_use]
    pub fn create_snapshot(&self) -> Snapshot {
        let now = self.timeline.read_time();
        let origin = SnapshotOrigin::new(self.store.get_state_id(), &self.timeline, now);
        let (policies, limit) =
            SavedLimit::save_store(&self.store, now, &self.timeline.get_reader());
        Snapshot(Envelope(SavedLimiter { origin, policies, limit }))
    }

    /// Adds what `snapshot` had used, less what it has regained since.
    ///
    /// # Errors
    /// If the snapshot's tuple has another length. Nothing has changed then.
    pub fn restore_snapshot(&self, snapshot: Snapshot) -> Result<(), ConfigError> {
        let SavedLimiter { origin, policies, limit } = snapshot.0.0;
        snapshot::check_member_count::<P>(&policies)?;
        let is_repeated = origin.record_restore(self.store.get_state_id(), &self.last_restored);
        let time = origin.read_restore_time(&self.timeline);
        limit.restore_store(&policies, &self.store, time, is_repeated, &self.timeline.get_reader());
        if let Some(duration) = limit.get_remaining_pause(time) {
            super::limit::pause_grants(self, duration);
        }
        Ok(())
    }
}

#[cfg(feature = "std")]
super::erased::implement_rate_limiter! {
    [P, C] Limiter<P, C> where [P: Policy, C: Clock,] timed [C: crate::Timer,]
    timeline: self.timeline;

    #[inline(always)]
    fn has_waiters(&self) -> bool {
        self.queue.is_active()
    }

    fn open_queue(&self) -> QueueRef<'_> {
        QueueRef::Borrowed(&self.queue)
    }
}

impl<P: Policy, C: Clock> fmt::Debug for Limiter<P, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Limiter")
            .field("policy", &self.get_policy())
            .field("available", &self.available())
            .finish_non_exhaustive()
    }
}
