//! The key table against a plain map of direct limiters, through growth, eviction and overflow.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hasher};
use std::time::Duration;

use atomic_limiter::{
    KeyedLimiter, Limiter, ManualClock, Policy, Rate, SlidingWindow, TokenBucket,
};

use super::operations::Choices;

/// Keeps only some bits of a key, so that hashes collide.
#[derive(Clone, Copy)]
struct MaskingHasher {
    mask: u64,
    state: u64,
}

impl BuildHasher for MaskingHasher {
    type Hasher = Self;

    fn build_hasher(&self) -> Self {
        *self
    }
}

impl Hasher for MaskingHasher {
    fn write(&mut self, bytes: &[u8]) {
        self.state = bytes
            .iter()
            .fold(self.state, |state, byte| state.wrapping_mul(31).wrapping_add((*byte).into()));
    }

    fn finish(&self) -> u64 {
        self.state & self.mask
    }
}

pub fn check_table(bytes: &[u8]) {
    let choices = &mut Choices(bytes);
    let rate = Rate::per_second(choices.choose_from(&[2, 5, 40]));
    match choices.choose_below(5) {
        3 => check_policy_changes(choices),
        4 => super::plans::check_plans(&mut Choices(&choices.0[..choices.0.len().min(1_000)])),
        0 => check_policy(TokenBucket::new(rate), choices),
        1 => check_policy(SlidingWindow::new(rate), choices),
        _ => {
            check_policy((TokenBucket::new(rate), SlidingWindow::new(Rate::per_second(4))), choices)
        }
    }
}

fn check_policy<P: Policy>(policy: P, choices: &mut Choices<'_>) {
    let (clock, max_keys) = (ManualClock::new(), choices.choose_from(&[3, 20, 300, 300]));
    let hasher = MaskingHasher { mask: choices.choose_from(&[0, 7, u64::MAX, u64::MAX]), state: 0 };
    let table: KeyedLimiter<String, _, _, _> =
        KeyedLimiter::with_clock_and_hasher(policy, clock.clone(), hasher)
            .with_max_keys(max_keys as usize);
    let (mut references, mut open) = (HashMap::new(), Vec::new());
    while !choices.0.is_empty() {
        clock.advance(Duration::from_millis(
            choices.choose_from(&[0, 0, 0, 0, 0, 1, 1, 20, 20, 150, 150, 2_500]),
        ));
        let key_count = choices.choose_from(&[2, 8, 200]);
        let key = choices.choose_below(key_count).to_string();
        let reference = references
            .entry(key.clone())
            .or_insert_with(|| Limiter::with_clock(policy, clock.clone()));
        let (handle, permits) = (table.select_key(&*key), 1 + choices.choose_below(3));
        // An overflow may refuse a key early, but never grants it more.
        let is_exact = table.overflow_count() == 0;
        assert!(
            handle.available() == reference.available()
                || !is_exact && handle.available() < reference.available(),
            "key {key} under {policy:?}"
        );
        match choices.choose_below(16) {
            0 => {
                table.reset(&*key);
                references.remove(&key);
                open.retain(|(open_key, _, _)| *open_key != key);
            }
            1 => {
                handle.pause_grants(Duration::from_millis(100));
                reference.pause_grants(Duration::from_millis(100));
            }
            // The newest grant's refund is exact in both.
            2..=4 if open.last().is_some_and(|(open_key, ..)| *open_key == key) => {
                let (_, grant, reference_grant) = open.pop().unwrap();
                handle.refund(grant);
                reference.refund(reference_grant);
                open.clear();
            }
            _ => {
                if let Ok(grant) = handle.try_acquire_n(permits) {
                    open.push((
                        key.clone(),
                        grant,
                        reference.try_acquire_n(permits).expect("the key is within its limit"),
                    ));
                } else {
                    assert!(!is_exact || reference.available() < permits);
                }
            }
        }
        assert!(table.len() as u64 <= max_keys);
    }
}

/// Supplied and default policies, evictions and late refunds. The policies have one burst, so that a
/// recovered key is full under each of them.
fn check_policy_changes(choices: &mut Choices<'_>) {
    let choose_policy = |choices: &mut Choices<'_>| {
        TokenBucket::new(Rate::per_minute(choices.choose_from(&[6, 60, 6_000]))).with_burst(10)
    };
    let (clock, mut default) = (ManualClock::new(), choose_policy(choices));
    let table = KeyedLimiter::with_clock(default, clock.clone()).with_max_keys(100);
    let references = [(); 2].map(|()| Limiter::with_clock(default, clock.clone()));
    let (mut supplied, mut is_exact, mut open) = ([None; 2], [true; 2], Vec::new());
    for step in 1.. {
        if choices.0.is_empty() {
            break;
        } else if step % 30 == 0 {
            // A ledger keeps 32 changes, and the two need not drop the same ones.
            open.clear();
        }
        clock.advance(Duration::from_millis(choices.choose_from(&[0, 0, 0, 10, 3_000, 110_000])));
        let key = choices.choose_below(2) as usize;
        match choices.choose_below(8) {
            0 => {
                default = choose_policy(choices);
                table.set_policy(default);
                for key in (0..2).filter(|key| supplied[*key].is_none()) {
                    references[key].set_policy(default);
                }
            }
            1 | 2 if !open.is_empty() => {
                let index = choices.choose_below(open.len() as u64) as usize;
                let (key, grant, reference_grant): (usize, _, _) = open.remove(index);
                table.refund(&key, grant);
                references[key].refund(reference_grant);
                // The table may restore less than a limiter that is never evicted.
                is_exact[key] = false;
            }
            operation => {
                let policy = if operation < 5 { choose_policy(choices) } else { default };
                supplied[key] = (policy != default).then_some(policy);
                references[key].set_policy(policy);
                let handle = table.select_key(&key);
                let handle = supplied[key].map_or(handle, |policy| handle.with_policy(policy));
                let permits = 1 + choices.choose_below(10);
                if let Ok(grant) = handle.try_acquire_n(permits) {
                    let expected = references[key].try_acquire_n(permits);
                    open.push((key, grant, expected.expect("the key is within its limit")));
                }
                let (actual, expected) = (handle.available(), references[key].available());
                assert!(
                    actual == expected || actual < expected && !is_exact[key],
                    "{actual}, not {expected}"
                );
            }
        }
    }
}
