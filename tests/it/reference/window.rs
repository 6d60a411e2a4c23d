//! A window as a list of grant times, against which refunds and changes of policy are exact.

use std::time::Duration;

use atomic_limiter::{Clock, Grant, Limiter, ManualClock, Rate, SlidingWindow, Status};

use super::operations::Choices;

const PERIOD: u64 = 1_000_000_000;

pub fn check_window_history(choices: &mut Choices<'_>) {
    let choose_count =
        |choices: &mut Choices<'_>| choices.choose_from(&[1, 2, 5, 10, 33, 100, 1_500]);
    let (clock, mut count) = (ManualClock::new(), choose_count(choices));
    let limiter = Limiter::with_clock(SlidingWindow::new(Rate::per_second(count)), clock.clone());
    // Each grant's time and kept permits, and the grants that are not settled.
    let (mut log, mut open) = (Vec::<(u64, u64)>::new(), Vec::<(usize, Grant)>::new());
    while !choices.0.is_empty() {
        clock.advance(Duration::from_millis(choices.choose_from(&[0, 0, 1, 30, 100, 500])));
        let now = clock.now_nanos();
        let used: u64 =
            log.iter().filter(|(time, _)| time + PERIOD > now).map(|(_, permits)| permits).sum();
        assert_eq!(
            limiter.available(),
            count.saturating_sub(used),
            "{count}/s at {now} after {log:?}"
        );
        match choices.choose_below(8) {
            0 => {
                count = choose_count(choices);
                limiter.set_policy(SlidingWindow::new(Rate::per_second(count)));
            }
            1..=3 if !open.is_empty() => {
                let (index, grant) = open.remove(choices.choose_below(open.len() as u64) as usize);
                log[index].1 = choices.choose_below(grant.get_permits());
                limiter.settle_grant(grant, log[index].1);
            }
            _ => {
                let permits = 1 + choices.choose_below(count.div_ceil(3));
                let result = limiter.try_acquire_n(permits);
                assert_eq!(result.is_ok(), used + permits <= count);
                if let Ok(grant) = result {
                    open.push((log.len(), grant));
                    log.push((now, permits));
                }
            }
        }
    }
}

/// With reservations and changes of the rate, no grant may exceed the rate that it was made under.
pub fn check_window_reservations(choices: &mut Choices<'_>) {
    let mut period = 1_000_000_000;
    let choose_count = |choices: &mut Choices<'_>| choices.choose_from(&[3, 5, 10, 40]);
    let (clock, mut count) = (ManualClock::new(), choose_count(choices));
    let limiter = Limiter::with_clock(SlidingWindow::new(Rate::per_second(count)), clock.clone());
    // Each grant's due time and kept permits, and the grants that are not settled.
    let (mut log, mut open) = (Vec::<(u64, u64)>::new(), Vec::<(usize, Grant)>::new());
    while !choices.0.is_empty() {
        clock.advance(Duration::from_millis(choices.choose_from(&[0, 0, 0, 10, 100, 300])));
        let operation = choices.choose_below(16);
        if operation == 0 {
            count = choose_count(choices);
            // A longer period need not count what has expired.
            let expired = log.iter_mut().filter(|(due, _)| due + period <= clock.now_nanos());
            expired.for_each(|(_, permits)| *permits = 0);
            period = choices.choose_from(&[1, 1, 1, 2, 5]) * 1_000_000_000;
            limiter.set_policy(SlidingWindow::new(Rate::new(count, Duration::from_nanos(period))));
        } else if operation < 7 && !open.is_empty() {
            let age = choices.choose_below(open.len().min(6) as u64) as usize;
            let (index, grant) = open.remove(open.len() - 1 - age);
            let permits = choices.choose_below(2) * choices.choose_below(grant.get_permits());
            log[index].1 = log[index].1.min(permits);
            limiter.settle_grant(grant, permits);
        } else if let Ok(grant) = limiter.reserve(
            1 + choices.choose_below(count.div_ceil(2)),
            Duration::from_millis(choices.choose_from(&[0, 0, 900, 3_000])),
        ) {
            let due = clock.now_nanos() + grant.delay().as_nanos() as u64;
            log.push((due, grant.get_permits()));
            open.push((log.len() - 1, grant));
            for (end, _) in log.iter().filter(|(end, _)| (due..due + period).contains(end)) {
                let in_window = log.iter().filter(|(time, _)| time <= end && time + period > *end);
                let used: u64 = in_window.map(|(_, permits)| permits).sum();
                assert!(used <= count, "{used} of {count} at {end} in {log:?}");
            }
        }
    }
}

/// The batches of a window, oldest first, each with its expiry and its permits.
struct BatchList {
    batches: Vec<(u64, u64)>,
    count: u64,
}

impl BatchList {
    fn count_used(&self, now: u64) -> u64 {
        self.batches.iter().filter(|batch| batch.0 > now).map(|batch| batch.1).sum()
    }

    fn get_fit_time(&self, permits: u64, now: u64) -> u64 {
        let mut times = [now].into_iter().chain(self.batches.iter().map(|batch| batch.0.max(now)));
        times.find(|time| self.count_used(*time) + permits <= self.count).unwrap()
    }

    fn add_permits(&mut self, permits: u64, due: u64) {
        self.batches.retain(|batch| batch.1 > 0);
        let last_expiry = self.batches.last().map_or(0, |batch| batch.0);
        self.batches.extend((permits > 0).then_some((last_expiry.max(due + PERIOD), permits)));
    }

    fn remove_permits(&mut self, mut permits: u64, due: u64) {
        for batch in self.batches.iter_mut().filter(|batch| batch.0 >= due + PERIOD) {
            let removed_permits = permits.min(batch.1);
            (batch.1, permits) = (batch.1 - removed_permits, permits - removed_permits);
        }
        assert_eq!(permits, 0, "a refund restores all of a grant");
    }
}

/// Every decision, wait and status is exact beside reservations, overruns, pauses and refunds, for
/// counts from 1 to the largest.
pub fn check_window_batches(choices: &mut Choices<'_>) {
    let choose_count = |choices: &mut Choices<'_>| {
        choices.choose_from(&[1, 2, 4, 7, 32, 100, 4_194_304, 150_000_000, 10_000_000_000])
    };
    let (clock, mut paused_until) = (ManualClock::new(), 0);
    let mut list = BatchList { batches: Vec::new(), count: choose_count(choices) };
    let create_policy = |count| SlidingWindow::new(Rate::per_second(count));
    let limiter = Limiter::with_clock(create_policy(list.count), clock.clone());
    let (divisor, mut open) = (choices.choose_from(&[1, 3, 50]), Vec::<(u64, Grant)>::new());
    while !choices.0.is_empty() {
        let millis = choices.choose_from(&[0, 0, 1, 1, 2, 10, 100, 1_000 / divisor]);
        clock.advance(Duration::from_millis(millis));
        let now = clock.now_nanos();
        open.retain(|(due, _)| due + PERIOD > now);
        let permits = match choices.choose_below(8) {
            0 => list.count / divisor,
            share => list.count / divisor * share / 8,
        };
        let permits = permits.max(1);
        match choices.choose_below(32) {
            0 => {
                list.count = choose_count(choices);
                limiter.set_policy(create_policy(list.count));
            }
            1 => {
                paused_until = paused_until.max(now + PERIOD / 4);
                limiter.pause_grants(Duration::from_nanos(PERIOD / 4));
            }
            2 => {
                limiter.charge_permits(permits);
                let fitting = permits.min(list.count.saturating_sub(list.count_used(now)));
                list.add_permits(fitting, now);
                list.add_permits(permits - fitting, list.get_fit_time(permits - fitting, now));
            }
            3..=12 if !open.is_empty() => {
                let (due, grant) = open.remove(choices.choose_below(open.len() as u64) as usize);
                let kept_permits = grant.get_permits() * choices.choose_from(&[0, 0, 1, 3]) / 4;
                list.remove_permits(grant.get_permits() - kept_permits, due);
                limiter.settle_grant(grant, kept_permits);
            }
            operation => {
                let max_wait = if operation < 18 { 3 * PERIOD } else { 0 };
                let due = list.get_fit_time(permits, now).max(paused_until);
                let wait = Duration::from_nanos(due - now);
                match limiter.reserve(permits, Duration::from_nanos(max_wait)) {
                    Ok(grant) => {
                        assert_eq!(grant.delay(), wait, "{permits} at {now}: {:?}", list.batches);
                        list.add_permits(permits, due);
                        // It has joined the newest batch. A receipt is kept for a grant below 2^32.
                        let joined_due = list.batches.last().unwrap().0 - PERIOD;
                        open.push((if permits >> 32 == 0 { joined_due } else { due }, grant));
                    }
                    Err(denied) => {
                        assert!(due - now > max_wait, "{permits} at {now}: {:?}", list.batches);
                        assert_eq!(denied.retry_after(), Some(wait));
                    }
                }
            }
        }
        let remaining = list.count.saturating_sub(list.count_used(now));
        let last_expiry = list.batches.iter().rfind(|batch| batch.1 > 0).map_or(0, |batch| batch.0);
        let expected = Status {
            limit: list.count,
            remaining: if paused_until > now { 0 } else { remaining },
            reset_after: Duration::from_nanos(last_expiry.max(paused_until).saturating_sub(now)),
        };
        assert_eq!(limiter.get_status(), expected, "at {now}: {:?}", list.batches);
    }
}
