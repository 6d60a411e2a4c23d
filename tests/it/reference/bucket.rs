//! A token bucket under every operation at once, with untimed grants and without.
//!
//! Two exact buckets bound it. One replays the history with each grant at its settled cost, and no
//! grant may exceed that. The other follows the limiter from its last refund or change of policy,
//! and the limiter may differ from it by one block at most.

use std::time::Duration;

use atomic_limiter::{Clock, Grant, Limiter, Rate, TokenBucket};

use super::coarse_clock::CoarseClock;
use super::operations::Choices;

/// Amounts are permits times this, so that a nanosecond earns the rate's count per second.
const PERMIT: i128 = 1_000_000_000;

#[derive(Clone, Copy, Debug)]
struct ExactBucket {
    per_second: i128,
    capacity: i128,
    /// Negative in debt.
    level: i128,
    updated_at: i128,
}

impl ExactBucket {
    fn new(policy: TokenBucket, now: i128) -> Self {
        let capacity = i128::from(policy.get_burst()) * PERMIT;
        Self {
            per_second: policy.get_rate().count().into(),
            capacity,
            level: capacity,
            updated_at: now,
        }
    }

    fn advance_to(&mut self, now: i128) {
        self.level = (self.level + (now - self.updated_at) * self.per_second).min(self.capacity);
        self.updated_at = now;
    }

    /// Stored permits are kept, and debt keeps its due time.
    fn change_policy(&mut self, policy: TokenBucket) {
        let next = Self::new(policy, self.updated_at);
        let debt = self.level.min(0) * next.per_second / self.per_second;
        *self = Self { level: debt + self.level.clamp(0, next.capacity), ..next };
    }

    /// The nanoseconds until the level is `amount`.
    fn get_wait(&self, amount: i128) -> i128 {
        ((amount - self.level).max(0) + self.per_second - 1) / self.per_second
    }
}

#[derive(Debug)]
enum Event {
    /// An overrun has no delay.
    Charge {
        permits: u64,
        delay: Option<i128>,
    },
    Change(TokenBucket),
    Reset,
}

struct OpenGrant {
    grant: Grant,
    event_index: usize,
    /// When the bucket would have been full after it, less the refunds since. `None` after a change.
    repaid_at: Option<i128>,
}

struct Model {
    limiter: Limiter<TokenBucket, CoarseClock>,
    clock: CoarseClock,
    exact: ExactBucket,
    /// How many nanoseconds of refill the limiter may be behind `exact`, and ahead of it.
    max_lag: i128,
    max_lead: i128,
    paused_until: i128,
    /// No charge has fallen due later.
    last_due: i128,
    events: Vec<(i128, Event)>,
    open_grants: Vec<OpenGrant>,
}

fn choose_policy(is_fast: bool, choices: &mut Choices<'_>) -> TokenBucket {
    let (counts, bursts): (&[u64], &[u64]) = match is_fast {
        true => (
            &[100_000, 700_000, 1_234_567, 1_000_000_000, 10_000_000_000],
            &[4_000, 30_000, 1_000_000],
        ),
        false => (&[1, 1, 2, 7, 1_000], &[1, 2, 3, 6, 60]),
    };
    TokenBucket::new(Rate::per_second(choices.choose_from(counts)))
        .with_burst(choices.choose_from(bursts))
}

impl Model {
    fn read_time(&self) -> i128 {
        self.clock.manual.now_nanos().into()
    }

    /// A block's nanoseconds under the policy in force, and what rounding may add.
    fn get_tolerance(&self) -> i128 {
        let resolution = self.clock.resolution.as_nanos() as i128;
        resolution.min(self.exact.capacity / self.exact.per_second / 1_000) + 3
    }

    /// When the limiter says that it will be full. A pause hides that.
    fn read_reset_time(&self) -> Option<i128> {
        let reset_at = self.read_time() + self.limiter.get_status().reset_after.as_nanos() as i128;
        (reset_at > self.paused_until || self.paused_until <= self.read_time()).then_some(reset_at)
    }

    /// Restarts the follower from the limiter's own status.
    fn copy_level(&mut self) {
        self.exact.advance_to(self.read_time());
        let reset_at = self.read_reset_time();
        let backlog = reset_at.unwrap_or(self.paused_until) - self.read_time();
        self.exact.level = self.exact.capacity - backlog * self.exact.per_second;
        self.max_lag = self.get_tolerance();
        self.max_lead = if reset_at.is_some() { self.get_tolerance() } else { backlog };
    }

    fn add_charge(&mut self, permits: u64, delay: Option<i128>) {
        self.exact.level -= i128::from(permits) * PERMIT;
        let debt_end = self.read_time() + self.exact.get_wait(0) + self.max_lag;
        self.last_due = self.last_due.max(debt_end);
        self.events.push((self.read_time(), Event::Charge { permits, delay }));
    }

    /// Returns the advice, if the request is refused.
    fn reserve_permits(&mut self, permits: u64, max_wait: Duration) -> Option<Duration> {
        let (started_at, cost) = (self.read_time(), i128::from(permits) * PERMIT);
        self.exact.advance_to(started_at);
        let exact_wait = self.exact.get_wait(cost).max(self.paused_until - started_at);
        let result = self.limiter.reserve(permits, max_wait);
        let blocked_time = self.read_time() - started_at;
        assert!(blocked_time <= self.get_tolerance(), "blocked for {blocked_time} ns");
        self.exact.advance_to(self.read_time());
        let Some(wait) =
            result.as_ref().map_or_else(|denied| denied.retry_after(), |grant| Some(grant.delay()))
        else {
            assert!(cost > self.exact.capacity);
            return None;
        };
        assert_eq!(result.is_ok(), wait <= max_wait);
        let total_wait = blocked_time + wait.as_nanos() as i128;
        assert!(
            (exact_wait - self.max_lead..=exact_wait + self.max_lag).contains(&total_wait)
                && started_at + total_wait >= self.paused_until,
            "{permits} permits wait {total_wait} ns, not {exact_wait}: {:?}",
            self.exact
        );
        let Ok(grant) = result else { return Some(wait) };
        self.add_charge(permits, Some(wait.as_nanos() as i128));
        self.last_due = self.last_due.max(started_at + total_wait);
        if self.paused_until > started_at {
            // It is charged as of the end of the pause.
            self.copy_level();
        }
        let (event_index, repaid_at) = (self.events.len() - 1, self.read_reset_time());
        self.open_grants.push(OpenGrant { grant, event_index, repaid_at });
        None
    }

    /// The manual's bound: a refund restores at least the part of its grant that is not repaid.
    fn settle_grant(&mut self, open: OpenGrant, actual_permits: u64) {
        let returned = i128::from(open.grant.get_permits() - actual_permits) * PERMIT;
        let returned_time = returned / self.exact.per_second;
        let before = self.read_reset_time();
        self.limiter.settle_grant(open.grant, actual_permits);
        if let (Some(repaid_at), Some(before), Some(after)) =
            (open.repaid_at, before, self.read_reset_time())
        {
            let is_newest = open.event_index + 1 == self.events.len() && repaid_at == before;
            let paid_until = self.read_time().max(if is_newest { 0 } else { self.last_due });
            // A receipt has 31 bits.
            let tolerance =
                2 * self.get_tolerance() + ((self.exact.capacity / self.exact.per_second) >> 29);
            let expected = returned_time.min(repaid_at - paid_until);
            assert!(
                before - after >= expected - tolerance,
                "restored {} ns of {expected}",
                before - after
            );
        }
        for other in &mut self.open_grants {
            other.repaid_at = other.repaid_at.map(|time| time - returned_time - 1);
        }
        if let Event::Charge { permits, .. } = &mut self.events[open.event_index].1 {
            *permits = actual_permits;
        }
        self.copy_level();
    }

    fn run_step(&mut self, is_fast: bool, choices: &mut Choices<'_>) {
        let burst = (self.exact.capacity / PERMIT) as u64;
        let [interval, refill_time] =
            [PERMIT, self.exact.capacity].map(|amount| (amount / self.exact.per_second) as u64);
        let steps = [
            0,
            0,
            0,
            1,
            interval,
            choices.choose_below(3 * interval + 1),
            20_000,
            refill_time / 3,
            2 * refill_time,
        ];
        self.clock.manual.advance(Duration::from_nanos(choices.choose_from(&steps)));
        let weights = [1, 1, 2, 3, 1 + choices.choose_below(burst), (burst - burst / 1_500), burst];
        let permits = choices.choose_from(&weights);
        match choices.choose_below(32) {
            0..8 => (0..choices.choose_below(if is_fast { 70 } else { 3 }))
                .for_each(|_| _ = self.reserve_permits(1, Duration::ZERO)),
            8..15 => _ = self.reserve_permits(permits, Duration::ZERO),
            15 => {
                if let Some(wait) = self.reserve_permits(permits, Duration::ZERO) {
                    self.clock.manual.advance(wait);
                    assert_eq!(
                        self.reserve_permits(permits, Duration::ZERO),
                        None,
                        "after its advice"
                    );
                }
            }
            16..19 => _ = self.reserve_permits(permits, Duration::from_nanos(refill_time)),
            19..26 if !self.open_grants.is_empty() => {
                let age = choices.choose_from(&[0, 0, 1, 2, 9, 999]) as usize;
                let open = self.open_grants.remove(self.open_grants.len().saturating_sub(1 + age));
                let actual_permits =
                    choices.choose_below(2) * choices.choose_below(open.grant.get_permits());
                self.settle_grant(open, actual_permits);
            }
            26 => {
                self.exact.advance_to(self.read_time());
                self.limiter.charge_permits(permits);
                self.add_charge(permits, None);
            }
            27 => {
                let duration = choices.choose_from(&[1, 20_000, refill_time]);
                self.limiter.pause_grants(Duration::from_nanos(duration));
                self.paused_until = self.paused_until.max(self.read_time() + i128::from(duration));
            }
            28 if choices.choose_below(4) == 0 => {
                self.limiter.reset();
                self.events.push((self.read_time(), Event::Reset));
                self.open_grants.iter_mut().for_each(|open| open.repaid_at = None);
                self.paused_until = 0;
                assert_eq!(self.limiter.available(), burst);
                self.copy_level();
            }
            28..31 => {
                let policy = choose_policy(is_fast, choices);
                self.limiter.set_policy(policy);
                self.exact = ExactBucket::new(policy, self.read_time());
                self.events.push((self.read_time(), Event::Change(policy)));
                self.open_grants.iter_mut().for_each(|open| open.repaid_at = None);
                self.copy_level();
            }
            _ => {
                // A bucket that has been idle for long enough shows and grants its whole burst.
                let idle_time = self.limiter.get_status().reset_after;
                self.clock.manual.advance(idle_time);
                assert_eq!(self.limiter.available(), burst);
                assert_eq!(self.reserve_permits(burst, Duration::ZERO), None, "the whole burst");
            }
        }
    }
}

pub fn check_bucket_history(choices: &mut Choices<'_>) {
    let is_fast = choices.choose_below(2) == 0;
    let has_blocks = is_fast && choices.choose_below(8) > 0;
    let clock = if has_blocks { CoarseClock::new() } else { CoarseClock::default() };
    let policy = choose_policy(is_fast, choices);
    let mut model = Model {
        limiter: Limiter::with_clock(policy, clock.clone()),
        clock,
        exact: ExactBucket::new(policy, 0),
        max_lag: 0,
        max_lead: 2,
        paused_until: 0,
        last_due: 0,
        events: Vec::new(),
        open_grants: Vec::new(),
    };
    model.max_lag = model.get_tolerance();
    while !choices.0.is_empty() {
        model.run_step(is_fast, choices);
    }
    check_replay(policy, &model.events);
    check_due_times(policy, &model.events);
}

/// Each grant that was due at once fits in a bucket that had only the charges that were kept.
fn check_replay(policy: TokenBucket, events: &[(i128, Event)]) {
    let mut replay = ExactBucket::new(policy, 0);
    for (index, (time, event)) in events.iter().enumerate() {
        replay.advance_to(*time);
        // Each policy's arithmetic is right to a nanosecond.
        let rounding = 2 * replay.per_second;
        match *event {
            Event::Charge { permits, delay } => {
                replay.level -= i128::from(permits) * PERMIT;
                let is_within = replay.level >= -rounding || delay != Some(0) || permits == 0;
                assert!(is_within, "{replay:?} after {policy:?} and {:?}", &events[..=index]);
            }
            Event::Reset => replay.level = replay.capacity,
            Event::Change(policy) => {
                replay.level += rounding;
                replay.change_policy(policy);
            }
        }
    }
}

/// The grants that one policy has made obey its ceiling at the times that they fall due.
fn check_due_times(mut policy: TokenBucket, events: &[(i128, Event)]) {
    for epoch in events.split_inclusive(|(_, event)| !matches!(event, Event::Charge { .. })) {
        let (mut bucket, mut grants) = (ExactBucket::new(policy, 0), Vec::new());
        for (time, event) in epoch {
            match *event {
                Event::Charge { permits, delay } => {
                    grants.extend(delay.map(|delay| (time + delay, permits)))
                }
                Event::Change(next) => policy = next,
                Event::Reset => {}
            }
        }
        grants.sort_unstable();
        for (due, permits) in grants {
            bucket.advance_to(due);
            bucket.level -= i128::from(permits) * PERMIT;
            assert!(bucket.level >= -2 * bucket.per_second, "{bucket:?} in {epoch:?}");
        }
    }
}
