//! Direct versions of the policies in exact arithmetic, and a driver that holds a limiter to them.

use std::time::Duration;

use atomic_limiter::{
    AdjustablePolicy, Clock, Grant, LeakyBucket, Limiter, ManualClock, Policy, Rate, SlidingWindow,
    SmoothBursty, SmoothWarmingUp, TokenBucket,
};

/// Turns bytes into choices. Past their end, every choice is 0.
pub struct Choices<'a>(pub &'a [u8]);

impl Choices<'_> {
    pub fn choose_below(&mut self, bound: u64) -> u64 {
        let (head, rest) = self.0.split_at(self.0.len().min(if bound > 256 { 4 } else { 1 }));
        self.0 = rest;
        head.iter().fold(0, |sum, byte| sum << 8 | u64::from(*byte)) % bound
    }

    pub fn choose_from(&mut self, options: &[u64]) -> u64 {
        options[self.choose_below(options.len() as u64) as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Token,
    Leaky,
    Bursty,
    Window,
}

#[derive(Clone, Debug)]
struct ReferencePolicy {
    kind: Kind,
    count: i128,
    period: i128,
    /// Amounts are permits times `period`, so a nanosecond earns `count`.
    capacity: i128,
    /// The level at time 0 had it risen steadily since: negative in debt.
    level: i128,
    /// A window's grants, by due time.
    log: Vec<i128>,
}

impl ReferencePolicy {
    fn choose_policy(kind: Kind, choices: &mut Choices<'_>) -> Self {
        let count = choices.choose_from(&[1, 2, 3, 5, 6, 7, 10, 50, 70, 100, 1_000, 2_000]).into();
        let period = i128::from(choices.choose_from(&[1, 10, 1_000, 3_000, 60_000])) * 1_000_000;
        let capacity = match kind {
            Kind::Token => i128::from(1 + choices.choose_below(40)) * period,
            Kind::Bursty => 1_000_000_000 * count,
            Kind::Leaky | Kind::Window => 0,
        };
        let level = if kind == Kind::Token { capacity } else { 0 };
        Self { kind, count, period, capacity, level, log: Vec::new() }
    }

    fn get_rate(&self) -> Rate {
        Rate::new(self.count as u64, Duration::from_nanos(self.period as u64))
    }

    fn to_token_bucket(&self) -> TokenBucket {
        TokenBucket::new(self.get_rate()).with_burst((self.capacity / self.period) as u64)
    }

    fn get_level(&self, time: i128) -> i128 {
        (self.level + time * self.count).min(self.capacity)
    }

    fn get_ready_time(&self, n: i128) -> Option<i128> {
        let reaches = |level: i128| (level - self.level + self.count - 1).div_euclid(self.count);
        match self.kind {
            Kind::Token => (n * self.period <= self.capacity).then(|| reaches(n * self.period)),
            Kind::Leaky | Kind::Bursty => Some(reaches(0)),
            Kind::Window if n > self.count => None,
            Kind::Window => {
                let blocker = self.log.iter().rev().nth((self.count - n) as usize);
                Some(blocker.map_or(0, |due| due + self.period))
            }
        }
    }

    fn add_charge(&mut self, n: i128, now: i128, due: i128) {
        if self.kind == Kind::Window {
            let due = self.log.last().map_or(due, |last| due.max(*last));
            return self.log.extend((0..n).map(|_| due));
        }
        let at = if Some(due) > self.get_ready_time(n) { due } else { now };
        self.level = self.get_level(at) - n * self.period - at * self.count;
    }

    fn count_available(&self, now: i128) -> i128 {
        match (self.kind, self.get_level(now)) {
            (Kind::Window, _) => {
                self.count
                    - self
                        .log
                        .iter()
                        .rev()
                        .take(self.count as usize)
                        .filter(|due| *due + self.period > now)
                        .count() as i128
            }
            (_, ..0) => 0,
            (Kind::Token, level) => level / self.period,
            (_, level) => level / self.period + 1,
        }
    }
}

/// Runs the calls that `bytes` describe, and panics at the first wrong result.
pub fn check_operations(bytes: &[u8]) {
    let choices = &mut Choices(bytes);
    let [token, leaky, bursty, window] = [Kind::Token, Kind::Leaky, Kind::Bursty, Kind::Window]
        .map(|kind| ReferencePolicy::choose_policy(kind, choices));
    match choices.choose_below(20) {
        0 => check_decisions(token.to_token_bucket(), vec![token], choices),
        1 => check_decisions(LeakyBucket::new(leaky.get_rate()), vec![leaky], choices),
        2 => check_decisions(SmoothBursty::new(bursty.get_rate()), vec![bursty], choices),
        3 => check_decisions(SlidingWindow::new(window.get_rate()), vec![window], choices),
        4 => check_decisions(
            (token.to_token_bucket(), SlidingWindow::new(window.get_rate())),
            vec![token, window],
            choices,
        ),
        5 => check_late_settlements(token.to_token_bucket(), &[token], choices),
        6 => check_late_settlements(
            (token.to_token_bucket(), SlidingWindow::new(window.get_rate())),
            &[token, window],
            choices,
        ),
        7 => check_late_settlements(LeakyBucket::new(leaky.get_rate()), &[leaky], choices),
        8 => check_late_settlements(SmoothBursty::new(bursty.get_rate()), &[bursty], choices),
        9 => {
            // However warm, it is never faster than a leaky bucket.
            let warm_up = Duration::from_millis(choices.choose_from(&[0, 1, 500, 4_000]));
            check_late_settlements(
                SmoothWarmingUp::new(leaky.get_rate(), warm_up),
                &[leaky],
                choices,
            )
        }
        10 => check_late_settlements(SlidingWindow::new(window.get_rate()), &[window], choices),
        11 | 12 => super::window::check_window_history(choices),
        14 | 15 => super::window::check_window_reservations(choices),
        17 => super::bucket::check_bucket_history(choices),
        18 | 19 => super::window::check_window_batches(choices),
        13 => super::warm_up::check_warm_up(choices),
        _ => {
            check_changes(token.to_token_bucket(), token, choices, ReferencePolicy::to_token_bucket)
        }
    }
}

/// A window rounds to a tick of up to 500 ns, so with one about, steps are whole microseconds.
fn advance_time(
    clock: &ManualClock,
    references: &[ReferencePolicy],
    choices: &mut Choices<'_>,
) -> i128 {
    let reference = &references[choices.choose_below(references.len() as u64) as usize];
    let (interval, period) = ((reference.period / reference.count) as u64, reference.period as u64);
    let random = choices.choose_below(interval * 3);
    let step = choices.choose_from(&[
        0,
        0,
        0,
        1,
        interval - 1,
        interval,
        interval + 1,
        random,
        period / 2,
        period,
    ]);
    let granularity =
        if references.iter().any(|reference| reference.kind == Kind::Window) { 1_000 } else { 1 };
    clock.advance(Duration::from_nanos(step / granularity * granularity));
    clock.now_nanos().into()
}

fn choose_weight(references: &[ReferencePolicy], choices: &mut Choices<'_>) -> u64 {
    let random = 1 + choices.choose_below(references[0].count as u64 + 1);
    choices.choose_from(&[1, 1, 1, 2, 3, random])
}

fn check_decisions<P: Policy>(
    policy: P,
    mut references: Vec<ReferencePolicy>,
    choices: &mut Choices<'_>,
) {
    let clock = ManualClock::new();
    let limiter = Limiter::with_clock(policy, clock.clone());
    while !choices.0.is_empty() {
        check_step(&limiter, &clock, &mut references, choices);
    }
}

fn check_step<P: Policy>(
    limiter: &Limiter<P, ManualClock>,
    clock: &ManualClock,
    references: &mut [ReferencePolicy],
    choices: &mut Choices<'_>,
) {
    let now = advance_time(clock, references, choices);
    let available =
        references.iter().map(|reference| reference.count_available(now)).min().unwrap();
    assert_eq!(i128::from(limiter.available()), available, "{limiter:?} at {now}");
    let n = choose_weight(references, choices);
    if choices.choose_below(8) == 0 {
        let taken = available.min(n.into());
        assert_eq!(i128::from(limiter.try_acquire_up_to(n)), taken);
        return references
            .iter_mut()
            .filter(|_| taken > 0)
            .for_each(|reference| reference.add_charge(taken, now, now));
    }
    let ready_at = references
        .iter()
        .try_fold(now, |latest, reference| Some(latest.max(reference.get_ready_time(n.into())?)));
    let wait = ready_at.map(|ready_at| Duration::from_nanos((ready_at - now) as u64));
    let exactly = wait.unwrap_or_default();
    let max_wait =
        [Duration::ZERO, Duration::ZERO, exactly.saturating_sub(Duration::from_nanos(1)), exactly]
            [choices.choose_below(4) as usize];
    match limiter.reserve(n, max_wait) {
        Err(denied) => assert!(
            denied.retry_after() == wait && wait.is_none_or(|wait| wait > max_wait),
            "{denied:?}, not {wait:?}: {limiter:?}"
        ),
        Ok(grant) => {
            assert!(
                Some(grant.delay()) == wait && grant.delay() <= max_wait,
                "{grant:?}, not {wait:?}: {limiter:?}"
            );
            let due = ready_at.unwrap();
            // In a tuple, a bucket can give a window a time between two of its ticks.
            if choices.choose_below(4) == 0 || (references.len() > 1 && due % 1_000 != 0) {
                limiter.refund(grant);
            } else {
                references
                    .iter_mut()
                    .for_each(|reference| reference.add_charge(n.into(), now, due));
            }
        }
    }
}

/// Settles in any order and at any time, with pauses. The charges that were kept must still obey the ceiling.
fn check_late_settlements<P: Policy>(
    policy: P,
    references: &[ReferencePolicy],
    choices: &mut Choices<'_>,
) {
    let clock = ManualClock::new();
    let limiter = Limiter::with_clock(policy, clock.clone());
    let (mut open, mut kept) = (Vec::<(i128, Grant)>::new(), Vec::<(i128, i128)>::new());
    while !choices.0.is_empty() {
        let (now, n) =
            (advance_time(&clock, references, choices), choose_weight(references, choices));
        if choices.choose_below(3) == 0 && !open.is_empty() {
            let age = choices.choose_from(&[0, 1, 2, 3, 9, 999]) as usize;
            let (due, grant) = open.remove(open.len().saturating_sub(1 + age));
            let actual_permits =
                choices.choose_below(2) * choices.choose_below(grant.get_permits());
            limiter.settle_grant(grant, actual_permits);
            kept.extend((actual_permits > 0).then_some((due, actual_permits.into())));
        } else if choices.choose_below(40) == 0 {
            limiter.pause_grants(Duration::from_millis(choices.choose_from(&[1, 100, 5_000])));
        } else if let Ok(grant) =
            limiter.reserve(n, Duration::from_secs(choices.choose_from(&[0, 0, 1, 1_000])))
        {
            open.push((now + grant.delay().as_nanos() as i128, grant));
        }
    }
    kept.extend(open.iter().map(|(due, grant)| (*due, i128::from(grant.get_permits()))));
    // Of grants that are due together, the next caller pays for the largest.
    kept.sort_unstable();
    for (reference, first) in
        references.iter().flat_map(|reference| (0..kept.len()).map(move |first| (reference, first)))
    {
        let (mut total, mut largest) = (0, 0);
        for (due, n) in &kept[first..] {
            (total, largest) = (total + n, largest.max(*n));
            let span = due - kept[first].0;
            // Due times are rounded up to a nanosecond.
            let allowed = reference.capacity + (span + 1) * reference.count;
            let within = match reference.kind {
                Kind::Window => span >= reference.period || total <= reference.count,
                Kind::Token => total * reference.period < allowed,
                // The next caller pays for the last request.
                Kind::Leaky => (total - n) * reference.period < allowed,
                // After a refund, the last request made can fall due before an earlier reservation.
                Kind::Bursty => (total - largest) * reference.period < allowed,
            };
            assert!(within, "{total} permits in {span} ns under {policy:?}");
        }
    }
}

/// A change keeps the permits, capped at the new burst, and debt keeps its due time.
fn check_changes<P: AdjustablePolicy>(
    policy: P,
    mut reference: ReferencePolicy,
    choices: &mut Choices<'_>,
    build: fn(&ReferencePolicy) -> P,
) {
    let clock = ManualClock::new();
    let limiter = Limiter::with_clock(policy, clock.clone());
    while !choices.0.is_empty() {
        let now = advance_time(&clock, std::slice::from_ref(&reference), choices);
        let _ = limiter.reserve(
            1 + choices.choose_below(3),
            Duration::from_secs(choices.choose_from(&[0, 1_000])),
        );
        let wait = |limiter: &Limiter<P, _>| {
            limiter.try_acquire().map(|grant| limiter.refund(grant)).err()?.retry_after()
        };
        let interval = |reference: &ReferencePolicy| {
            Duration::from_nanos((reference.period / reference.count) as u64)
        };
        let (available, debt) = (
            limiter.available(),
            wait(&limiter).and_then(|wait| wait.checked_sub(interval(&reference))),
        );
        reference = ReferencePolicy::choose_policy(reference.kind, choices);
        limiter.set_policy(build(&reference));
        assert_eq!(
            limiter.available(),
            available.min((reference.capacity / reference.period) as u64),
            "at {now}"
        );
        if let Some(debt) = debt.filter(|debt| debt.as_nanos() > 1) {
            assert!(wait(&limiter).unwrap().abs_diff(debt + interval(&reference)).as_nanos() <= 2);
        }
    }
}
