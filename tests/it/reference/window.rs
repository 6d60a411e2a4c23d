//! A window as a list of grant times, against which refunds and changes of policy are exact.

use std::time::Duration;

use atomic_limiter::{Clock, Grant, Limiter, ManualClock, Rate, SlidingWindow};

use super::operations::Choices;

pub fn check_window_history(choices: &mut Choices<'_>) {
    const PERIOD: u64 = 1_000_000_000;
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
