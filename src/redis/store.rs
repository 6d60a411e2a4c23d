//! A key on Redis as the crate's front ends see it. No method here waits for the server.

use super::backend::RemoteKey;
use super::operations::settle_charge;
use super::reservation::CancellableReservation;
use crate::algorithm::{Burst, ReadyTime, Request};
use crate::clock::{Clock, DEFAULT_SLACK, DefaultClock, Timer};
use crate::outcome::{Grant, to_nanos};
use crate::store::MAX_MEMBERS;
use crate::wait::{
    BoxFuture, QueueRef, QueueStore, StartedReservation, SuppliedPolicy, TimedGrant, TimedStore,
};

impl QueueStore for RemoteKey {
    fn as_queue_store(&self) -> &dyn QueueStore {
        self
    }

    fn read_time(&self) -> u64 {
        DefaultClock.now_nanos()
    }

    fn park_until(&self, time: u64) {
        DefaultClock.park_until(time);
    }

    fn get_supplied_policy(&self) -> SuppliedPolicy {
        self.supplied_policy.clone().map(|policy| policy as _)
    }

    fn run_under_policy(
        &self,
        policy: &SuppliedPolicy,
        operation: &mut dyn FnMut(&dyn QueueStore),
    ) {
        let supplied_policy = policy.clone().and_then(|policy| policy.downcast().ok());
        operation(&Self { supplied_policy, ..self.clone() });
    }

    fn start_reservation(&self, request: Request) -> StartedReservation {
        if request.permits == 0 {
            return StartedReservation::Ready(Ok(TimedGrant {
                grant: self.create_empty_grant(),
                due: 0,
            }));
        }
        let call = self.start_call(request.permits);
        // A refund that is still in flight may have made the cached refusal wrong.
        if !request.is_immediate() {
            call.clear_denial();
        }
        StartedReservation::Pending(Box::pin(CancellableReservation::start_single(call, request)))
    }

    fn get_ready_time(&self, queued_permits: u64, permits: u64) -> (u64, ReadyTime) {
        let (call, now) = (self.start_call(permits), self.read_time());
        (now, call.estimate_ready_time(queued_permits, now))
    }

    fn refund_grant(&self, grant: &Grant) -> bool {
        drop(settle_charge(self.start_call(0), grant, 0));
        true
    }

    fn get_pause_end(&self) -> u64 {
        self.start_call(0).get_cached_pause_end()
    }

    fn has_recovered(&self) -> bool {
        false
    }

    fn get_bursts(&self) -> [Option<Burst>; MAX_MEMBERS] {
        self.start_call(0).get_cached_bursts(self.read_time())
    }

    fn is_remote(&self) -> bool {
        true
    }

    fn has_waiters(&self) -> bool {
        self.backend.queues.has_waiters(self.compute_hash(), &*self.base)
    }

    fn open_queue(&self) -> QueueRef<'_> {
        self.backend.queues.open_queue(self.compute_hash(), &*self.base, self.read_time())
    }
}

impl TimedStore for RemoteKey {
    fn sleep_until(&self, time: u64) -> BoxFuture<'_, ()> {
        Box::pin(DefaultClock.sleep_until(time))
    }

    fn get_slack(&self) -> u64 {
        to_nanos(DEFAULT_SLACK)
    }
}
