//! Waiting for several limits at once, by backfilling.
//!
//! A waiter has one ticket for all its limits, and takes its position by that ticket in any queue
//! that it joins. It stands in the queue of its *bottleneck*, the limit that is ready last. Once it
//! is the head there, that reservation fixes its *due time*, and it leaves a *claim* for that time on
//! each other limit. Later waiters pass a claim unless they would delay it; then the queue reserves
//! for the claim first. At the due time the waiter reserves the rest, and takes all the grants.
//!
//! - **No livelock.** A waiter yields only to older ones, and holds nothing while it does. So the
//!   oldest is the head wherever it stands, and no waiter can make an older one start again.
//! - **No starvation.** Callers that do not queue, and other processes, can still empty a limit
//!   before the due time. The waiter then reserves that limit earlier, by a *lead time* that at least
//!   doubles with each such loss, so it soon exceeds any wait that they can cause.
//! - **No provisional grant.** A queue does not advance past a joint head, so the reservation that
//!   a waiter gives up is its queue's newest, and is refunded in full.
//!
//! A late timer is made up for on every limit alike, by reserving as of the due time.
//!
//! No two queue locks are held together. Each limit has its own timeline, and times here are on the
//! first one's.

use std::sync::Arc;
use std::task::Waker;

use super::entries::{QueueId, WaitRequest, WaiterKind, create_ticket};
use super::queue::{Intent, PartState, PartStatus, Release, WaitProgress, run_refund_with_waiters};
use super::waiter::poll_with_timer;
use super::{QueueRef, StartedReservation, TimedStore};
use crate::algorithm::Request;
use crate::outcome::{Denied, Grant, NEVER};

/// Timelines keep their measured offset until it is off by more, so that a due time converts back exactly.
const MAX_OFFSET_ERROR: u128 = 100_000;

/// A bottleneck's reservation moves with a due time that slips by up to this fraction of its wait.
const LEAD_TIME_DIVISOR: u64 = 8;

#[derive(Clone, Copy)]
pub struct JointLimit<'a> {
    pub store: &'a dyn TimedStore,
    pub permits: u64,
    /// How long the request may wait for this limit.
    pub timeout: u64,
}

/// A grant for each limit, or the refusal with the index of the limit that caused it.
pub type JointResult = Result<Vec<Grant>, (usize, Denied)>;

/// The waiter's request to one limit.
struct Part<'a> {
    index: usize,
    store: &'a dyn TimedStore,
    queue: QueueRef<'a>,
    request: WaitRequest,
    status: PartStatus,
    /// Added to the limit's times.
    offset: i128,
    lead_time: u64,
    /// Whether the queue may hold anything of it.
    is_registered: bool,
    /// Whether `status` shows the limit's ready time even while the part is absent.
    has_estimate: bool,
    /// Whether it has yielded in this poll.
    has_yielded: bool,
}

impl Part<'_> {
    fn get_queue_id(&self) -> QueueId {
        std::ptr::from_ref(&*self.queue).addr()
    }

    fn to_joint_time(&self, time: u64) -> i128 {
        i128::from(time) + self.offset
    }

    fn to_own_time(&self, time: i128) -> u64 {
        (time - self.offset).clamp(0, NEVER.into()) as u64
    }

    fn is_absent(&self) -> bool {
        matches!(self.status.state, PartState::Absent { .. })
    }

    fn is_behind(&self) -> bool {
        matches!(
            self.status.state,
            PartState::Behind | PartState::Absent { has_older_waiter: true }
        )
    }

    /// The time, and whether older waiters are to blame for it. The greatest is the bottleneck.
    fn get_rank(&self, now: i128) -> (i128, bool, bool) {
        let PartStatus { ready_time, now: own_now, .. } = self.status;
        let ready_at = if ready_time.ready_at > own_now {
            self.to_joint_time(ready_time.ready_at)
        } else {
            now
        };
        (ready_at.max(now), self.is_behind(), !self.is_absent())
    }

    fn apply_intent(&mut self, intent: Intent, waker: &Waker) {
        self.is_registered |= !matches!(intent, Intent::Poll);
        self.has_estimate &= matches!(intent, Intent::Poll);
        self.status = self.queue.update_part(self.store, &self.request, intent, waker);
        self.has_yielded |= self.status.has_yielded;
    }

    /// When its reservation fell due, if the timer's lateness since then is to be made up for.
    fn get_catch_up_time(&self) -> Option<i128> {
        let PartState::Held { due, .. } = self.status.state else { return None };
        let lateness = self.status.now.saturating_sub(due);
        (1..=self.status.allowance).contains(&lateness).then(|| self.to_joint_time(due))
    }

    /// What the part must do to fall due at `due`, which is certain, or `None` if it is set for that.
    fn choose_intent(
        &self,
        due: i128,
        now: i128,
        as_of: Option<i128>,
        awaited_queue: QueueId,
    ) -> Option<Intent> {
        let PartStatus { state, not_before, tolerance, now: own_now, .. } = self.status;
        let own_due = if due > now { self.to_own_time(due) } else { 0 };
        let is_too_late = not_before > own_due.max(own_now).saturating_add(tolerance);
        let is_too_early = |time: u64| own_due > time.max(own_now).saturating_add(tolerance);
        let is_needed = due - now <= self.lead_time.into();
        let is_set = match state {
            PartState::Absent { .. } => false,
            PartState::Held { due, .. } => !is_too_late && !is_too_early(due),
            _ => is_needed || !is_too_late && !is_too_early(not_before),
        };
        (!is_set).then_some(match is_needed {
            true => Intent::Reserve {
                not_before: own_due,
                as_of: as_of.map(|time| self.to_own_time(time).min(own_now)),
            },
            false => Intent::Yield { awaited_queue, due: own_due, has_claim: true },
        })
    }
}

impl Drop for Part<'_> {
    fn drop(&mut self) {
        if self.is_registered {
            self.queue.cancel_ticket(self.store, self.request.ticket);
        }
    }
}

struct JointWaiter<'a> {
    parts: Vec<Part<'a>>,
    /// The index of the part whose reservation fixed the due time, unless the waiter is behind others.
    bottleneck: Option<usize>,
    /// `None` before the first poll.
    wake_at: Option<i128>,
    /// The index of the part whose clock it sleeps on.
    timer_index: usize,
    /// How long after `wake_at` this poll has come.
    timer_lateness: Option<u64>,
    has_lost_grant: bool,
}

type Progress = WaitProgress<Result<Vec<Grant>, (usize, Denied)>>;

impl<'a> JointWaiter<'a> {
    fn new(limits: &[JointLimit<'a>]) -> Self {
        let ticket = create_ticket();
        let create_part =
            |(index, &JointLimit { store, permits, timeout }): (_, &JointLimit<'a>)| {
                let slack = store.get_slack();
                Part {
                    index,
                    store,
                    queue: store.open_queue(),
                    request: WaitRequest::new(store, ticket, permits, timeout, slack),
                    status: PartStatus::UNKNOWN,
                    offset: 0,
                    lead_time: 0,
                    is_registered: false,
                    has_estimate: true,
                    has_yielded: false,
                }
            };
        // `collect` would leave spare capacity, which adds up over many waiters.
        let mut parts = Vec::with_capacity(limits.len());
        parts.extend(
            limits.iter().enumerate().filter(|(_, limit)| limit.permits > 0).map(create_part),
        );
        let queue_ids: Arc<[_]> = parts.iter().map(Part::get_queue_id).collect();
        parts.iter_mut().for_each(|part| part.request.kind = WaiterKind::Joint(queue_ids.clone()));
        Self {
            parts,
            bottleneck: None,
            wake_at: None,
            timer_index: 0,
            timer_lateness: None,
            has_lost_grant: false,
        }
    }

    /// The refusal with the longest wait, if some limit cannot serve its part within its timeout.
    fn check_timeouts(&self) -> Result<(), (usize, Denied)> {
        let check_part = |part: &Part| {
            let result = part.status.ready_time.check_wait(part.status.now, part.request.timeout);
            (result.unwrap_or_else(|denied| denied.wait), part.index, result.is_err())
        };
        let checks = self.parts.iter().map(check_part);
        match checks.clone().max() {
            Some((wait, index, _)) if checks.clone().any(|check| check.2) => {
                Err((index, Denied { wait }))
            }
            _ => Ok(()),
        }
    }

    fn poll_parts(&mut self, waker: &Waker) -> Progress {
        let has_yielded = self.parts.iter().any(|part| part.has_yielded);
        for part in &mut self.parts {
            (part.request.has_yielded, part.has_yielded) = (has_yielded, false);
            part.apply_intent(Intent::Poll, waker);
        }
        let now = i128::from(self.parts[0].status.now);
        self.timer_lateness = self.wake_at.and_then(|wake_at| u64::try_from(now - wake_at).ok());
        self.bottleneck.take_if(|index| self.parts[*index].is_absent());
        for part in &mut self.parts {
            let offset = now - i128::from(part.status.now);
            if offset.abs_diff(part.offset) > MAX_OFFSET_ERROR {
                part.offset = offset;
            }
            // A waiter that is always polled late must not count as leaked for ever.
            if self.timer_lateness > Some(part.request.poll_timeout) {
                part.request.poll_timeout = part.request.poll_timeout.saturating_mul(2);
            }
            part.has_estimate = self.bottleneck.is_none();
        }
        if self.wake_at.is_none()
            && let Err(refusal) = self.check_timeouts()
        {
            return WaitProgress::Finished(Err(refusal));
        }
        loop {
            if let Some(progress) = self.advance_plan(waker) {
                return progress;
            }
        }
    }

    /// Makes one step of the protocol. `None` if it has made a reservation, which may change the plan.
    fn advance_plan(&mut self, waker: &Waker) -> Option<Progress> {
        for part in &self.parts {
            if let PartState::Refused(denied) = part.status.state {
                return Some(WaitProgress::Finished(Err((part.index, denied))));
            }
        }
        let now = self.parts.iter().map(|part| part.to_joint_time(part.status.now)).max()?;
        if self.parts.iter().any(|part| part.status.state == PartState::Pending) {
            return Some(self.plan_sleep(now, None));
        }
        let candidates = self.parts.iter().enumerate();
        let candidates = candidates.filter(|(_, part)| !part.is_absent() || part.has_estimate);
        let index = candidates.max_by_key(|(_, part)| part.get_rank(now)).map_or(0, |part| part.0);
        let bottleneck = &mut self.parts[index];
        let ((due, is_behind, is_queued), awaited_queue) =
            (bottleneck.get_rank(now), bottleneck.get_queue_id());
        if !is_queued {
            bottleneck.apply_intent(Intent::Reserve { not_before: 0, as_of: None }, waker);
            return None;
        }
        if is_behind {
            self.bottleneck = None;
            let is_other =
                |part: &&mut Part| part.is_registered && part.get_queue_id() != awaited_queue;
            for part in self.parts.iter_mut().filter(is_other) {
                let due = part.to_own_time(due);
                part.apply_intent(Intent::Yield { awaited_queue, due, has_claim: false }, waker);
            }
            return Some(self.plan_sleep(now, None));
        }
        let wait = (due - now).min(NEVER.into()) as u64;
        let has_lost_permits = self.bottleneck.replace(index).is_some_and(|last| last != index);
        if wait > 0 && bottleneck.store.get_pause_end() <= bottleneck.status.now {
            bottleneck.lead_time = match has_lost_permits {
                true => bottleneck.lead_time.max(wait.saturating_mul(2)),
                false => bottleneck.lead_time.max(wait / LEAD_TIME_DIVISOR),
            };
        }
        let (as_of, mut has_reserved) = (bottleneck.get_catch_up_time(), false);
        for (other_index, part) in self.parts.iter_mut().enumerate() {
            part.has_estimate = false;
            if (other_index != index || wait == 0)
                && let Some(intent) = part.choose_intent(due, now, as_of, awaited_queue)
            {
                part.apply_intent(intent, waker);
                has_reserved |= matches!(intent, Intent::Reserve { .. }) || !part.is_absent();
            }
        }
        let is_due = |part: &Part| matches!(part.status.state, PartState::Held { due, .. } if due <= part.status.now);
        match (has_reserved, self.parts.iter().all(is_due)) {
            (_, true) => self.take_grants(waker).map(|grants| WaitProgress::Finished(Ok(grants))),
            (true, _) => None,
            (false, _) => Some(self.plan_sleep(now, Some(due))),
        }
    }

    /// Sleeps until a queue's wake-up time, or until an absent part must reserve for `due`.
    fn plan_sleep(&mut self, now: i128, due: Option<i128>) -> Progress {
        let get_wake_time = |part: &Part| match (part.status.state, due) {
            (PartState::Absent { .. }, Some(due)) => Some(due - i128::from(part.lead_time)),
            (PartState::Held { due, .. }, _) if due <= part.status.now => None,
            _ => Some(part.to_joint_time(part.status.wake_at)),
        };
        let wake_at = self.parts.iter().filter_map(get_wake_time).min().unwrap_or(now);
        let queued = self.parts.iter().enumerate().filter(|(_, part)| !part.is_absent());
        let timer = queued.min_by_key(|(_, part)| get_wake_time(part).unwrap_or(i128::MAX));
        (self.wake_at, self.timer_index) = (Some(wake_at), timer.map_or(0, |(index, _)| index));
        WaitProgress::SleepUntil(self.parts[self.timer_index].to_own_time(wake_at))
    }

    /// Takes every part's grant. If a racing call has taken one back, it refunds the others.
    fn take_grants(&mut self, waker: &Waker) -> Option<Vec<Grant>> {
        let was_delayed =
            |part: &Part| matches!(part.status.state, PartState::Held { was_delayed: true, .. });
        let release = Release {
            was_delayed: self.parts.iter().any(was_delayed),
            timer_lateness: self.timer_lateness,
            has_lost_grant: self.has_lost_grant,
        };
        let take_part =
            |part: &Part| part.queue.take_part(part.store, part.request.ticket, release);
        let grants: Vec<_> = self.parts.iter().map_while(take_part).collect();
        if grants.len() == self.parts.len() {
            self.parts.iter_mut().for_each(|part| part.is_registered = false);
            return Some(grants);
        }
        self.has_lost_grant = true;
        for (part, grant) in self.parts.iter().zip(&grants) {
            run_refund_with_waiters(part.store, || part.store.refund_grant(grant));
        }
        self.parts.iter_mut().for_each(|part| part.apply_intent(Intent::Poll, waker));
        None
    }
}

/// Waits until every limit can grant its permits. No limit may appear twice with permits. Unless there
/// are waiters, the caller has tried without a wait.
pub async fn acquire_jointly(limits: &[JointLimit<'_>]) -> JointResult {
    #[cfg(feature = "redis")]
    if let Some(remote) = limits.iter().find(|limit| limit.store.is_remote()) {
        let waiting = wait_in_queues(limits);
        return Box::pin(super::surplus::wait_or_take_surplus(limits, remote.store, true, waiting))
            .await;
    }
    wait_in_queues(limits).await
}

async fn wait_in_queues(limits: &[JointLimit<'_>]) -> JointResult {
    let mut waiter = JointWaiter::new(limits);
    let mut grants = Vec::new();
    if !waiter.parts.is_empty() {
        let poll =
            |waker: &Waker| (waiter.poll_parts(waker), waiter.parts[waiter.timer_index].store);
        grants = poll_with_timer(poll).await?;
    }
    let waited = grants.iter().map(|grant| grant.delay).max().filter(|_| waiter.wake_at.is_some());
    // Settlement needs to know whether a grant was delayed at all.
    grants.iter_mut().for_each(|grant| grant.delay = waited.unwrap_or(0).max(grant.delay.min(1)));
    let mut grants = grants.into_iter();
    let get_grant = |limit: &JointLimit| match limit.permits {
        0 => match limit.store.start_reservation(Request::new(0, 0)) {
            StartedReservation::Ready(Ok(empty)) => empty.grant,
            _ => unreachable!("a request for no permits is granted at once"),
        },
        _ => grants.next().expect("each part has a grant"),
    };
    Ok(limits.iter().map(get_grant).collect())
}
