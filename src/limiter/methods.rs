//! The public methods of one limit, written once for a limiter and for a key's handle.

/// Expands inside an `impl` block of a [`Limit`](super::limit::Limit) type with the parameters `P`
/// and `C`, and the methods `read_store` and `replace_policy`. The async methods take `$receiver`,
/// and need `$bounds`.
macro_rules! implement_limiter_methods {
    ($this:ident, receiver: [$($receiver:tt)*], bounds: [$($bounds:tt)*]) => {
        /// Takes one permit. The [crate's page](crate) has an example.
        ///
        /// # Errors
        /// If there is none.
        #[inline(always)]
        pub fn try_acquire(&self) -> Result<$crate::Grant, $crate::Denied> {
            self.try_acquire_now(1, None)
        }

        /// Takes `n` permits, or none. A request for 0 is granted and changes nothing.
        /// [`Denied`](crate::Denied) has an example.
        ///
        /// # Errors
        /// If they are not there. `retry_after` is `None` if they never can be.
        #[inline]
        pub fn try_acquire_n(&self, n: u64) -> Result<$crate::Grant, $crate::Denied> {
            self.try_acquire_now(n, None)
        }

        /// Takes as many permits as are [`available`](Self::available), up to `n`, and returns how
        /// many. [`SlidingWindow`](crate::SlidingWindow) has an example.
        #[must_use = "fewer permits than asked for may have been granted"]
        pub fn try_acquire_up_to(&self, n: u64) -> u64 {
            $crate::limiter::limit::reserve_up_to(self, n).map_or(0, |grant| grant.get_permits())
        }

        /// How many calls of [`try_acquire`](Self::try_acquire) would pass now. Takes nothing.
        /// [`refund`](Self::refund) has an example.
        #[inline]
        pub fn available(&self) -> u64 {
            self.get_quota().remaining
        }

        /// How much of the limit is left. Takes nothing. [`Status`](crate::Status) has an example.
        pub fn get_status(&self) -> $crate::Status {
            self.get_quota().to_status()
        }

        /// A status for each member of a tuple, in order, or the one of a single policy.
        ///
        /// ```
        /// use atomic_limiter::{Limiter, Rate, SlidingWindow};
        ///
        /// let [hourly, daily] = [Rate::per_hour(10), Rate::per_day(100)].map(SlidingWindow::new);
        /// let limiter = Limiter::new((hourly, daily));
        /// limiter.try_acquire_n(3)?;
        /// assert!(limiter.iter_statuses().map(|status| status.remaining).eq([7, 97]));
        /// # Ok::<(), atomic_limiter::Denied>(())
        /// ```
        pub fn iter_statuses(&self) -> impl Iterator<Item = $crate::Status> {
            self.read_store(Store::collect_statuses).into_iter().map(QuotaStatus::to_status)
        }

        /// The policy in force. [`set_policy`](Self::set_policy) has an example.
        pub fn get_policy(&self) -> P {
            self.read_store(|store, time| P::load_policy(&store.members, time))
        }

        /// Reserves `n` permits that fall due within `max_wait`. The caller owes
        /// [`Grant::delay`](crate::Grant::delay). [`Grant`](crate::Grant) has an example.
        ///
        /// # Errors
        /// If the wait would be longer, or a leaky bucket's queue would overflow. `retry_after` is
        /// then the whole wait.
        #[inline]
        pub fn reserve(&self, n: u64, max_wait: core::time::Duration) -> Result<$crate::Grant, $crate::Denied> {
            $crate::limiter::limit::decide_request(self, Request::new(n, $crate::outcome::to_nanos(max_wait)))
        }

        /// Replaces a grant's estimated cost with the real one, at any later time and in any order.
        ///
        /// A higher cost is charged as by [`charge_permits`](Self::charge_permits). A lower one
        /// restores as much as keeps the other grants within the ceiling, and queued waiters get
        /// it at once. A grant from another limiter or key, or from before a reset, changes nothing.
        ///
        /// ```
        /// use atomic_limiter::{Limiter, ManualClock, Rate, TokenBucket};
        ///
        /// let tokens = Limiter::with_clock(TokenBucket::new(Rate::per_minute(60_000)), ManualClock::new());
        /// let grant = tokens.try_acquire_n(4_000)?;
        /// tokens.settle_grant(grant, 500);
        /// assert_eq!(tokens.available(), 59_500);
        /// # Ok::<(), atomic_limiter::Denied>(())
        /// ```
        pub fn settle_grant(&self, grant: $crate::Grant, actual_permits: u64) {
            $crate::limiter::limit::settle_grant(self, &grant, actual_permits);
        }

        /// Returns permits that were not used: [`settle_grant`](Self::settle_grant) at 0.
        ///
        /// ```
        /// use atomic_limiter::{Limiter, Rate, SlidingWindow};
        ///
        /// let limiter = Limiter::new(SlidingWindow::new(Rate::per_hour(10)));
        /// let grant = limiter.try_acquire_n(4)?;
        /// limiter.refund(grant);
        /// assert_eq!(limiter.available(), 10);
        /// # Ok::<(), atomic_limiter::Denied>(())
        /// ```
        pub fn refund(&self, grant: $crate::Grant) {
            self.settle_grant(grant, 0);
        }

        /// Charges `n` permits that have been used already. What is not available becomes debt,
        /// which later callers wait for.
        ///
        /// ```
        /// use atomic_limiter::{Limiter, ManualClock, Rate, TokenBucket};
        ///
        /// let limiter = Limiter::with_clock(TokenBucket::new(Rate::per_second(10)), ManualClock::new());
        /// limiter.charge_permits(29);
        /// assert_eq!(limiter.try_acquire().unwrap_err().retry_after().unwrap().as_secs(), 2);
        /// ```
        pub fn charge_permits(&self, n: u64) {
            $crate::limiter::limit::charge_permits(self, None, n);
        }

        /// Grants nothing for `duration`, to queued waiters either, as after a 429 with
        /// `Retry-After`. Only [`reset`](Self::reset) ends it early.
        ///
        /// ```
        /// use atomic_limiter::{Limiter, ManualClock, Rate, TokenBucket};
        /// use std::time::Duration;
        ///
        /// let limiter = Limiter::with_clock(TokenBucket::new(Rate::per_second(10)), ManualClock::new());
        /// limiter.pause_grants(Duration::from_secs(30));
        /// assert_eq!(limiter.try_acquire().unwrap_err().retry_after(), Some(Duration::from_secs(30)));
        /// ```
        pub fn pause_grants(&self, duration: core::time::Duration) {
            $crate::limiter::limit::pause_grants(self, $crate::outcome::to_nanos(duration));
        }

        /// Follows what a server has reported in its response to the request that `grant` paid for.
        ///
        /// Until the server's reset, no more is granted than it has left, less what has been granted
        /// since `grant`. The policy still holds too. The status is ignored if a later grant's has been
        /// applied, and a reset counts as at most a day away. It takes a [`Status`](crate::Status) too.
        ///
        /// ```
        /// use atomic_limiter::{Limiter, ManualClock, Rate, Status, TokenBucket};
        /// use std::time::Duration;
        ///
        /// let clock = ManualClock::new();
        /// let limiter = Limiter::with_clock(TokenBucket::new(Rate::per_hour(5_000)), clock.clone());
        /// let (grant, _in_flight) = (limiter.try_acquire()?, limiter.try_acquire()?);
        /// let reset_after = Duration::from_secs(60);
        /// limiter.apply_server_status(&grant, Status { limit: 5_000, remaining: 10, reset_after });
        /// assert_eq!(limiter.available(), 9);
        /// clock.advance(reset_after);
        /// assert_eq!(limiter.available(), 5_000);
        /// # Ok::<(), atomic_limiter::Denied>(())
        /// ```
        #[cfg(feature = "std")]
        pub fn apply_server_status(&self, grant: &$crate::Grant, status: impl Into<$crate::ServerStatus>) {
            $crate::limiter::limit::apply_server_status(self, grant, status.into());
        }

        /// Makes the limit as good as new: it forgets every charge and server status, and ends a pause. Queued waiters
        /// are served from the new state, and settling an earlier grant changes nothing. For a key,
        /// debt that a full table has kept by hash stays.
        ///
        /// ```
        /// use atomic_limiter::{Limiter, Rate, TokenBucket};
        ///
        /// let limiter = Limiter::new(TokenBucket::new(Rate::per_hour(10)));
        /// limiter.try_acquire_n(10)?;
        /// limiter.pause_grants(std::time::Duration::MAX);
        /// limiter.reset();
        /// assert_eq!(limiter.available(), 10);
        /// # Ok::<(), atomic_limiter::Denied>(())
        /// ```
        #[cfg(feature = "std")]
        pub fn reset(&self) {
            $crate::limiter::limit::reset_limit(self);
        }

        /// Changes the policy while the limit is in use. No decision waits for the change.
        ///
        /// A token bucket keeps its permits, capped at the new burst, and debt keeps its due time.
        /// A window keeps its history. Guava's two policies follow Guava's `setRate`. Queued
        /// waiters get the new rate.
        ///
        /// ```
        /// use atomic_limiter::{Limiter, Rate, SlidingWindow};
        ///
        /// let limiter = Limiter::new(SlidingWindow::new(Rate::per_hour(10)));
        /// limiter.try_acquire_n(7)?;
        /// limiter.set_policy(SlidingWindow::new(Rate::per_hour(20)));
        /// assert_eq!(limiter.available(), 13);
        /// assert_eq!(limiter.get_policy().get_rate(), Rate::per_hour(20));
        /// # Ok::<(), atomic_limiter::Denied>(())
        /// ```
        #[cfg(feature = "std")]
        pub fn set_policy(&self, policy: P) {
            $crate::wait::queue::run_with_suspended_queue(self, usize::MAX, || self.replace_policy(&policy));
        }

        /// A [`Lease`](crate::Lease) that takes `batch` permits at a time, or as many as there are.
        /// It takes none until it is used. A batch of 0 counts as 1.
        pub fn lease(&self, batch: u64) -> $crate::Lease<'_, P, C, Self> {
            $crate::Lease::new(self, batch)
        }

        /// Blocks the thread until it gets `n` permits, in turn with the other waiters: Guava's
        /// `acquire`.
        ///
        /// ```
        /// use atomic_limiter::{LeakyBucket, Limiter, Rate};
        ///
        /// let limiter = Limiter::new(LeakyBucket::new(Rate::per_second(1_000)));
        /// for _ in 0..3 {
        ///     limiter.acquire_blocking(1)?;
        /// }
        /// # Ok::<(), atomic_limiter::Denied>(())
        /// ```
        ///
        /// # Errors
        /// At once, if the request can never fit or a leaky bucket's queue would overflow.
        #[cfg(feature = "std")]
        #[inline]
        pub fn acquire_blocking(&self, n: u64) -> Result<$crate::Grant, $crate::Denied> {
            $crate::limiter::waiting::acquire_blocking(self, n, u64::MAX)
        }

        /// As [`acquire_blocking`](Self::acquire_blocking), within `timeout`: Guava's `tryAcquire`.
        ///
        /// # Errors
        /// As [`acquire_timeout`](Self::acquire_timeout).
        #[cfg(feature = "std")]
        #[inline]
        pub fn acquire_blocking_timeout(&self, n: u64, timeout: core::time::Duration) -> Result<$crate::Grant, $crate::Denied> {
            $crate::limiter::waiting::acquire_blocking(self, n, $crate::outcome::to_nanos(timeout))
        }

        /// Waits for `n` permits. On the default clock this needs the `tokio` feature.
        ///
        /// Waiters are served in the order in which they were first polled, and a large request is
        /// not starved. Dropping the future costs no permit and holds nobody up.
        ///
        /// ```
        /// use atomic_limiter::{Limiter, Rate, TokenBucket};
        ///
        /// # #[cfg(not(feature = "tokio"))] fn main() {}
        /// # #[cfg(feature = "tokio")]
        /// # #[tokio::main(flavor = "current_thread")]
        /// # async fn main() -> Result<(), atomic_limiter::Denied> {
        /// let limiter = Limiter::new(TokenBucket::new(Rate::per_second(500)).with_burst(1));
        /// for _ in 0..3 {
        ///     limiter.acquire(1).await?;
        /// }
        /// # Ok(()) }
        /// ```
        ///
        /// # Errors
        /// At once, if the request can never fit or a leaky bucket's queue would overflow.
        // `Timer` bounds the method, so that the compiler shows its advice when one is missing.
        #[cfg(feature = "std")]
        #[inline]
        pub fn acquire($($receiver)* $this, n: u64) -> impl Future<Output = Result<$crate::Grant, $crate::Denied>> + Send
        where
            C: $crate::Timer,
            $($bounds)*
        {
            $crate::limiter::waiting::Acquire::<Self, _>::new($this, n, u64::MAX)
        }

        /// As [`acquire`](Self::acquire), within `timeout`.
        ///
        /// # Errors
        /// Also at once, if the waiters ahead leave no chance of being served in time; or later, if
        /// other callers, a pause or a lower rate have taken that chance away.
        #[cfg(feature = "std")]
        #[inline]
        pub fn acquire_timeout(
            $($receiver)* $this,
            n: u64,
            timeout: core::time::Duration,
        ) -> impl Future<Output = Result<$crate::Grant, $crate::Denied>> + Send
        where
            C: $crate::Timer,
            $($bounds)*
        {
            $crate::limiter::waiting::Acquire::<Self, _>::new($this, n, $crate::outcome::to_nanos(timeout))
        }
    };
}
pub(crate) use implement_limiter_methods;
