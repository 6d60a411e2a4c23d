//! Keys with policies of their own, against a direct limiter each that is never swept or demoted.

use std::time::Duration;

use atomic_limiter::{
    AnyPolicy, Clock, FixedWindow, Grant, KeyedLimiter, Limiter, ManualClock, Rate, SlidingWindow,
    TokenBucket, try_acquire_all,
};

use super::operations::Choices;

const KEY_COUNT: usize = 4;

#[derive(Clone, Copy, PartialEq)]
enum Source {
    Default,
    Supplied,
    Pinned,
}

struct ReferenceKey {
    limiter: Limiter<AnyPolicy, ManualClock>,
    clock: ManualClock,
    source: Source,
    /// Grants of an earlier generation were made by a limiter that has been replaced.
    generation: u64,
    /// When the key would have recovered under its earlier policies.
    held_until: u64,
    paused_until: u64,
    /// Whether it has changed its policy while in use. A full table converts a debt by other rules.
    is_converted: bool,
}

impl ReferenceKey {
    fn has_recovered(&self) -> bool {
        self.held_until <= self.clock.now_nanos() && self.limiter.get_status().reset_after.is_zero()
    }

    fn is_unknown(&self) -> bool {
        self.source != Source::Pinned && self.has_recovered()
    }

    /// Before a change of the key's own policy.
    fn hold_debt(&mut self, policy: AnyPolicy) {
        if policy != self.limiter.get_policy() {
            let reset_after = self.limiter.get_status().reset_after.as_nanos() as u64;
            self.held_until = self.held_until.max(self.clock.now_nanos() + reset_after);
        }
    }

    fn change_policy(&mut self, policy: AnyPolicy, source: Source) {
        let is_changed = (policy, source) != (self.limiter.get_policy(), self.source);
        self.is_converted = !self.has_recovered() && (self.is_converted || is_changed);
        if self.has_recovered() && is_changed {
            (self.limiter, self.generation) =
                (Limiter::with_clock(policy, self.clock.clone()), self.generation + 1);
        }
        self.limiter.set_policy(policy);
        self.source = source;
    }

    /// Gives the key the policy that a request gets.
    fn select_policy(&mut self, supplied: Option<AnyPolicy>, default: AnyPolicy) {
        if self.source != Source::Pinned {
            self.hold_debt(supplied.unwrap_or(default));
            self.change_policy(
                supplied.unwrap_or(default),
                if supplied.is_some() { Source::Supplied } else { Source::Default },
            );
        }
    }
}

pub fn check_plans(choices: &mut Choices<'_>) {
    let (kind_count, first_kind) = (choices.choose_from(&[1, 1, 3]), choices.choose_below(3));
    let choose_policy = |choices: &mut Choices<'_>| -> AnyPolicy {
        let rate = Rate::new(choices.choose_from(&[4, 10, 50]), Duration::from_secs(10));
        match (first_kind + choices.choose_below(kind_count)) % 3 {
            0 => TokenBucket::new(rate).into(),
            1 => FixedWindow::new(rate).into(),
            _ => SlidingWindow::new(rate).into(),
        }
    };
    let (clock, mut default) = (ManualClock::new(), choose_policy(choices));
    let table = KeyedLimiter::with_clock(default, clock.clone())
        .with_max_keys(choices.choose_from(&[2, 100, 100]) as usize);
    let other = KeyedLimiter::with_clock(
        AnyPolicy::from(TokenBucket::new(Rate::per_second(1 << 20))),
        clock.clone(),
    );
    let create_key = |policy| ReferenceKey {
        limiter: Limiter::with_clock(policy, clock.clone()),
        clock: clock.clone(),
        source: Source::Default,
        generation: 0,
        held_until: 0,
        paused_until: 0,
        is_converted: false,
    };
    let mut references = [default; KEY_COUNT].map(create_key);
    let mut open = Vec::<(usize, u64, AnyPolicy, Grant, Grant)>::new();
    let mut history = Vec::new();
    while !choices.0.is_empty() {
        let elapsed = choices.choose_from(&[0, 0, 0, 0, 100, 100, 1_500, 1_500, 4_000, 12_000]);
        clock.advance(Duration::from_millis(elapsed));
        let (key, operation) =
            (choices.choose_below(KEY_COUNT as u64) as usize, choices.choose_below(32));
        // Most calls keep the key's policy. A limiter's status does not show its use during a pause.
        let is_paused = references[key].paused_until > clock.now_nanos();
        let supplied = match choices.choose_below(8) {
            0 if !is_paused => None,
            1 if !is_paused => Some(choose_policy(choices)),
            _ => Some(references[key].limiter.get_policy())
                .filter(|_| references[key].source == Source::Supplied),
        };
        let handle = supplied
            .map_or(table.select_key(&key), |policy| table.select_key(&key).with_policy(policy));
        let (permits, reference) = (1 + choices.choose_below(4), &mut references[key]);
        history.drain(..history.len().saturating_sub(12));
        history.push((elapsed, key, operation, supplied, permits));
        // A full table may refuse early. From then on, the reference takes only what the table grants.
        let is_exact = table.overflow_count() == 0;
        match operation {
            0 => {
                default = choose_policy(choices);
                table.set_policy(default);
                let defaults = references.iter_mut().filter(|key| key.source == Source::Default);
                defaults.for_each(|key| key.change_policy(default, Source::Default));
            }
            1 if is_paused => {}
            1 => {
                let policy = choose_policy(choices);
                handle.set_policy(policy);
                reference.hold_debt(policy);
                reference.change_policy(policy, Source::Pinned);
            }
            2 | 3 => {
                table.reset(&key);
                *reference =
                    ReferenceKey { generation: reference.generation + 1, ..create_key(default) };
                open.retain(|(open_key, ..)| *open_key != key);
            }
            4 => {
                if supplied.is_some() || reference.is_unknown() {
                    reference.select_policy(supplied, default);
                }
                reference.paused_until = clock.now_nanos() + 2_000_000_000;
                handle.pause_grants(Duration::from_millis(2_000));
                reference.limiter.pause_grants(Duration::from_millis(2_000));
                assert_eq!(
                    handle.with_policy(choose_policy(choices)).available(),
                    0,
                    "{history:?}"
                );
            }
            5..=7 => _ = handle.with_policy(choose_policy(choices)).get_status(),
            8..=15 if !open.is_empty() => {
                let index =
                    open.len() - 1 - choices.choose_below(open.len().min(3) as u64) as usize;
                let (key, generation, policy, grant, reference_grant) = open.remove(index);
                let (reference, actual_permits) =
                    (&mut references[key], choices.choose_below(grant.get_permits() + 3));
                let overrun = actual_permits.saturating_sub(grant.get_permits());
                // A fixed window's overrun needs its grant, which only the limiter that made it knows.
                if overrun > 0 && (generation != reference.generation || reference.is_unknown()) {
                    continue;
                }
                // A key that has been evicted is charged under its grant's policy.
                reference.is_converted |= overrun > 0 && policy != reference.limiter.get_policy();
                history.push((0, key, actual_permits, None, grant.get_permits()));
                table.select_key(&key).settle_grant(grant, actual_permits);
                reference.limiter.settle_grant(reference_grant, actual_permits);
            }
            16 | 17 => {
                reference.select_policy(supplied, default);
                let granted = handle.try_acquire_up_to(20);
                let expected =
                    reference.limiter.try_acquire_up_to(if is_exact { 20 } else { granted });
                assert!(
                    granted == expected || !is_exact && reference.is_converted,
                    "{granted}, not {expected}: {history:?}"
                );
            }
            _ => {
                reference.select_policy(supplied, default);
                let max_wait =
                    Duration::from_millis(if operation == 18 && is_exact { 15_000 } else { 0 });
                let result = match operation {
                    19..=22 => try_acquire_all([(&handle, permits), (&other.select_key(&0), 1)])
                        .map(|[grant, _]| grant),
                    _ => handle.reserve(permits, max_wait),
                };
                if !is_exact && result.is_err() {
                    continue;
                }
                let expected = reference.limiter.reserve(permits, max_wait);
                let describe = |result: &Result<Grant, _>| {
                    result.as_ref().map(Grant::delay).map_err(Clone::clone)
                };
                assert!(
                    describe(&result) == describe(&expected) || !is_exact && reference.is_converted,
                    "{result:?}, not {expected:?}: {history:?}"
                );
                if let (Ok(grant), Ok(expected)) = (result, expected) {
                    open.push((
                        key,
                        reference.generation,
                        reference.limiter.get_policy(),
                        grant,
                        expected,
                    ));
                }
            }
        }
        for (key, reference) in references.iter().enumerate() {
            let handle = table.select_key(&key);
            if reference.source == Source::Pinned {
                assert_eq!(
                    handle.get_policy(),
                    reference.limiter.get_policy(),
                    "key {key}: {history:?}"
                );
            }
            if table.overflow_count() == 0 {
                let expected = if reference.is_unknown() {
                    create_key(default).limiter.get_status()
                } else {
                    reference.limiter.get_status()
                };
                assert_eq!(
                    handle.get_status(),
                    expected,
                    "key {key} under {default:?}: {history:?}"
                );
            }
        }
    }
}
