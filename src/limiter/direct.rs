//! One limit, with its state inline.

use core::fmt;

use crossbeam_utils::CachePadded;

use super::access::{Access, StoreAccess, StoreOf};
use super::implement_limiter_methods;
use crate::algorithm::{Origin, Request};
use crate::clock::{Clock, DefaultClock, Timeline};
use crate::outcome::{Denied, Grant};
use crate::policy::{ConstPolicy, Policy};
use crate::store::member::MemberStore;
use crate::store::{Members, ReadTime, Store, Stored, create_state_id};
use crate::sync::const_fn;
#[cfg(feature = "std")]
use crate::wait::{QueueRef, queue::WaitQueue};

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
    store: CachePadded<StoreOf<P>>,
    timeline: Timeline<C>,
    #[cfg(feature = "std")]
    queue: WaitQueue,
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
                let members = MemberStore::new(policy, 0, (), true);
    Self::from_store(Store::new(members, 0, 0), Timeline::from_zero(clock))
            }
        }
}

impl<P: Policy, C> Limiter<P, C> {
    const_fn! {
        #[inline]
        const fn from_store(store: StoreOf<P>, timeline: Timeline<C>) -> Self {
            Self {
                store: CachePadded::new(store),
                timeline,
                #[cfg(feature = "std")]
                queue: WaitQueue::new(),
            }
        }
    }
}

impl<P: Policy, C: Clock> Limiter<P, C> {
    /// A limiter on the given clock. [`ManualClock`](crate::ManualClock) has an example.
    #[inline]
    pub fn with_clock(policy: P, clock: C) -> Self {
        let (timeline, now) = Timeline::start_now(clock);
        let members = P::Members::create_members(&policy, now, &|_| Origin::Limiter);
        Self::from_store(Store::new(members, create_state_id(), 0), timeline)
    }

    implement_limiter_methods!(self, receiver: [&], bounds: []);

    /// Everything but the first attempt: retries, a pause, a tuple, and state that has migrated.
    #[inline(never)]
    fn acquire_slowly(&self, permits: u64, lost_at: Option<u64>) -> Result<Grant, Denied> {
        self.store
            .try_reserve(Request::new(permits, 0), lost_at, &|| self.timeline.read_time())
            .expect(NEVER_EVICTED)
    }
}

impl<P: Policy, C: Clock> StoreAccess for Limiter<P, C> {
    type Policy = P;
    type Clock = C;

    #[inline(always)]
    fn get_timeline(&self) -> &Timeline<C> {
        &self.timeline
    }

    #[inline(always)]
    fn try_acquire_permits(&self, permits: u64) -> Result<Grant, Denied> {
        let attempt = self.store.try_acquire_once(
            permits,
            None,
            #[inline(always)]
            || self.timeline.read_time(),
        );
        attempt.unwrap_or_else(
            #[inline(always)]
            |lost_at| self.acquire_slowly(permits, lost_at),
        )
    }

    fn reserve_permits(&self, request: Request) -> Result<Grant, Denied> {
        self.store.try_reserve(request, None, &|| self.timeline.read_time()).expect(NEVER_EVICTED)
    }

    #[cfg(feature = "std")]
    #[inline(always)]
    fn probe_permits(&self, permits: u64) -> Option<u64> {
        let now = self.timeline.read_time();
        self.store.fits_now(permits, now).then_some(now)
    }

    #[cfg(feature = "std")]
    #[inline(always)]
    fn try_acquire_at(&self, permits: u64, now: u64) -> Result<Grant, Denied> {
        let attempt = self.store.try_acquire_once(permits, None, || now);
        attempt.unwrap_or_else(|lost_at| self.acquire_slowly(permits, lost_at))
    }

    #[inline]
    fn with_store<T>(
        &self,
        _: Access,
        operation: impl Fn(&StoreOf<P>, ReadTime<'_>) -> Stored<T>,
    ) -> T {
        operation(&self.store, &|| self.timeline.read_time()).expect(NEVER_EVICTED)
    }

    #[cfg(feature = "std")]
    fn replace_policy(&self, policy: &P) {
        self.with_store(Access::Adjust, |store, time| store.set_policy(policy, time));
    }

    #[cfg(feature = "std")]
    #[inline(always)]
    fn is_queue_active(&self) -> bool {
        self.queue.is_active()
    }

    #[cfg(feature = "std")]
    fn get_queue(&self) -> QueueRef<'_> {
        QueueRef::Borrowed(&self.queue)
    }

    #[cfg(feature = "std")]
    fn compute_identity(&self, _: bool) -> u64 {
        self.store.get_state_id()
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
