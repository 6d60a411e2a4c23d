//! Waiting for a remote limit. Its queue serves one waiter for each round trip, which may be far less
//! than the rate. So a waiter also asks by itself, whenever the limit seems to have its permits and those
//! of every older waiter. That delays none of them, and such calls go in parallel.

use std::future::{pending, poll_fn};
use std::pin::pin;
use std::task::Poll;

use super::entries::create_ticket;
use super::joint::{JointLimit, JointResult};
use super::ramp::MAX_RAMP_TIME;
use super::{StartedReservation, TimedStore};
use crate::algorithm::{Decision, Request};
use crate::outcome::Grant;
use crate::store::multi::conclude_decided;

/// After a wrong estimate, a waiter sleeps at least this fraction of its wait so far.
const BACKOFF_DIVISOR: u64 = 8;

/// The estimated time until each limit has its permits after those of the waiters before `ticket`, and
/// whether there are any.
fn estimate_wait(limits: &[JointLimit<'_>], ticket: u64) -> (u64, bool) {
    let (mut wait, mut is_behind) = (0, false);
    for JointLimit { store, permits, .. } in limits.iter().filter(|limit| limit.permits > 0) {
        let count_permits = || store.open_queue().count_unreserved_permits(ticket);
        if let Some(queued_permits) = store.has_waiters().then(count_permits).flatten() {
            let (now, ready_time) = store.get_ready_time(queued_permits, *permits);
            (wait, is_behind) = (wait.max(ready_time.ready_at.saturating_sub(now)), true);
        }
    }
    (wait, is_behind)
}

async fn try_reserve_each(limits: &[JointLimit<'_>]) -> Decision<Vec<Grant>> {
    let start_reservation =
        |limit: &JointLimit| limit.store.start_reservation(Request::new(limit.permits, 0));
    let mut decided = Decided { limits, decisions: Vec::new() };
    let (pending, ready): (Vec<_>, Vec<_>) = (limits.iter().map(start_reservation).enumerate())
        .partition(|(_, started)| matches!(started, StartedReservation::Pending(_)));
    decided.decisions.resize_with(limits.len(), || None);
    for (index, started) in ready.into_iter().chain(pending) {
        decided.decisions[index] = Some(started.wait_for_decision().await.map(|timed| timed.grant));
    }
    decided.take_grants()
}

/// Refunds the grants that it still has when it is dropped.
struct Decided<'a> {
    limits: &'a [JointLimit<'a>],
    decisions: Vec<Option<Decision<Grant>>>,
}

impl Decided<'_> {
    fn refund_grant(&mut self, index: usize) {
        if let Some(Ok(grant)) = self.decisions[index].take() {
            self.limits[index].store.refund_grant(&grant);
        }
    }

    fn take_grants(mut self) -> Decision<Vec<Grant>> {
        let refusals =
            self.decisions.iter().flatten().filter_map(|decision| decision.as_ref().err());
        let refusal = refusals.copied().max_by_key(|denied| denied.wait);
        conclude_decided(self.limits.len(), refusal, |index| self.refund_grant(index))?;
        Ok(self.decisions.drain(..).flatten().flatten().collect())
    }
}

impl Drop for Decided<'_> {
    fn drop(&mut self) {
        (0..self.decisions.len()).for_each(|index| self.refund_grant(index));
    }
}

/// Never finishes once the waiter is the first, since the queue then reserves for it.
async fn take_surplus(
    limits: &[JointLimit<'_>],
    ticket: u64,
    timer: &dyn TimedStore,
) -> Vec<Grant> {
    let (arrived_at, mut min_wait, mut ramp_end) = (timer.read_time(), 0, 0);
    loop {
        let (wait, true) = estimate_wait(limits, ticket) else { return pending().await };
        let (now, pause_end) = (timer.read_time(), timer.get_pause_end());
        // The queue spreads out the waiters that a pause has collected.
        if pause_end > arrived_at {
            ramp_end = pause_end.saturating_add(MAX_RAMP_TIME);
        }
        let wait = wait.max(ramp_end.saturating_sub(now)).max(std::mem::take(&mut min_wait));
        if wait > 0 {
            timer
                .sleep_until(now.saturating_add(wait.max((now - arrived_at) / BACKOFF_DIVISOR)))
                .await;
            continue;
        }
        match try_reserve_each(limits).await {
            Ok(mut grants) => {
                let delay = timer.read_time() - arrived_at;
                grants.iter_mut().for_each(|grant| grant.delay = delay);
                return grants;
            }
            Err(denied) => min_wait = denied.wait.max(1),
        }
    }
}

/// Runs `wait_in_queues`, unless the permits can be had without it. `timer` is a remote one of `limits`.
/// With `was_refused`, the caller has just asked for them.
pub async fn wait_or_take_surplus(
    limits: &[JointLimit<'_>],
    timer: &dyn TimedStore,
    was_refused: bool,
    wait_in_queues: impl Future<Output = JointResult>,
) -> JointResult {
    let (wait, is_behind) = estimate_wait(limits, u64::MAX);
    // A refusal also refreshes the queue's estimates.
    if wait == 0
        && (is_behind || !was_refused)
        && let Ok(grants) = try_reserve_each(limits).await
    {
        return Ok(grants);
    }
    let mut surplus = pin!(take_surplus(limits, create_ticket(), timer));
    let mut waiting = pin!(wait_in_queues);
    poll_fn(|context| match waiting.as_mut().poll(context) {
        Poll::Pending => surplus.as_mut().poll(context).map(Ok),
        result => result,
    })
    .await
}
