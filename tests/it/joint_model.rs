//! A seeded simulation of waiting on several limits, on a manual clock.

use std::sync::Arc;
use std::time::Duration;

use atomic_limiter::*;
use fastrand::Rng;

use crate::support::{Task, millis};

const DURATION_MILLIS: u64 = 6_000;

/// A waiter is released up to a step late, and the queue makes up for twice that.
const LATENESS_MILLIS: u64 = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Bucket,
    Sliding,
    Fixed,
    Leaky,
    Bursty,
    WarmingUp,
}

#[derive(Clone, Copy, Debug)]
struct Shape {
    kind: Kind,
    count: u64,
    period_millis: u64,
}

impl Shape {
    fn generate_shape(rng: &mut Rng) -> Self {
        use Kind::*;
        let kind = rng.choice([Bucket, Bucket, Sliding, Sliding, Fixed, Leaky, Bursty, WarmingUp]);
        Self { kind: kind.unwrap(), count: rng.u64(4..=12), period_millis: rng.u64(20..=200) }
    }

    fn create_policy(self) -> AnyPolicy {
        let period = millis(self.period_millis);
        let rate = Rate::new(self.count, period);
        match self.kind {
            Kind::Bucket => TokenBucket::new(rate).into(),
            Kind::Sliding => SlidingWindow::new(rate).into(),
            Kind::Fixed => FixedWindow::new(rate).into(),
            Kind::Leaky => LeakyBucket::new(rate).into(),
            Kind::Bursty => SmoothBursty::new(rate).with_max_stored(period).into(),
            Kind::WarmingUp => SmoothWarmingUp::new(rate, period).into(),
        }
    }

    /// `uses` are the times and permits of the kept charges, in order.
    fn check_ceiling(self, uses: &[(u64, u64)], context: &str) {
        let Self { kind, count, period_millis: period } = self;
        for (index, &(start, _)) in uses.iter().enumerate() {
            let mut total = 0;
            for &(time, permits) in uses[index..].iter().take(80) {
                total += permits;
                let span = time - start + LATENESS_MILLIS;
                let ceiling = match kind {
                    Kind::Sliding => count * (span / period + 1),
                    Kind::Fixed => {
                        count * (time / period - start.saturating_sub(LATENESS_MILLIS) / period + 1)
                    }
                    Kind::Bucket => count + count * span / period,
                    Kind::Bursty => count + MAX_COST + count * span / period,
                    Kind::Leaky | Kind::WarmingUp => MAX_COST + count * span / period,
                };
                assert!(total <= ceiling, "{total} from {start} to {time} ms, {self:?}, {context}");
            }
        }
    }
}

const MAX_COST: u64 = 4;

fn create_limit(shape: Shape, clock: &ManualClock, is_key: bool) -> Arc<dyn RateLimiter> {
    let policy = shape.create_policy();
    match is_key {
        true => {
            Arc::new(Arc::new(KeyedLimiter::with_clock(policy, clock.clone())).select_owned_key(7))
        }
        false => Arc::new(Limiter::with_clock(policy, clock.clone())),
    }
}

/// The index of each limit, with its cost.
type Costs = Vec<(usize, u64)>;

struct Call {
    costs: Costs,
    started_at: u64,
    cancel_at: u64,
    poll_count: u64,
    task: Task<'static, Result<Vec<Grant>, Denied>>,
}

#[derive(Clone, Copy, Debug)]
struct Scenario {
    seed: u64,
    /// Every call needs every limit, and none is cancelled, settled or paused.
    is_uniform: bool,
    has_pollers: bool,
    /// The clock sometimes jumps, and a call is sometimes leaked.
    has_stalls: bool,
}

struct Simulation {
    scenario: Scenario,
    rng: Rng,
    shapes: Vec<Shape>,
    limits: Vec<AnyLimiter>,
    now: u64,
    /// For each limit, the time and the permits of its kept charges.
    uses: Vec<Vec<(u64, u64)>>,
    /// When to settle which limit's grant, and the index of its use.
    settlements: Vec<(u64, usize, Grant, usize)>,
}

impl Simulation {
    fn generate_costs(&mut self) -> Costs {
        let mut indices: Vec<_> = (0..self.limits.len()).collect();
        self.rng.shuffle(&mut indices);
        if self.scenario.is_uniform {
            return indices.into_iter().map(|index| (index, 1)).collect();
        }
        indices.truncate(self.rng.usize(1..=3));
        indices.into_iter().map(|index| (index, self.rng.u64(1..=MAX_COST))).collect()
    }

    fn select_limits(&self, costs: &Costs) -> Vec<(AnyLimiter, u64)> {
        costs.iter().map(|&(index, cost)| (self.limits[index].clone(), cost)).collect()
    }

    fn start_call(&mut self) -> Call {
        let costs = self.generate_costs();
        let requests = self.select_limits(&costs);
        let task = match &requests[..] {
            [(limit, cost)] if self.rng.bool() => {
                let (limit, cost) = (limit.clone(), *cost);
                Task::spawn_task(async move { Ok(vec![limit.acquire(cost).await?]) })
            }
            _ => Task::spawn_task(acquire_all_iter(requests)),
        };
        let is_cancelled = !self.scenario.is_uniform && self.rng.u8(..8) == 0;
        let cancel_at = if is_cancelled { self.now + self.rng.u64(..100) } else { u64::MAX };
        Call { costs, started_at: self.now, cancel_at, poll_count: 1, task }
    }

    fn record_grants(&mut self, costs: &Costs, grants: Vec<Grant>) {
        for (&(index, cost), grant) in costs.iter().zip(grants) {
            assert_eq!(grant.get_permits(), cost);
            if !self.scenario.is_uniform && self.rng.u8(..4) == 0 {
                let time = self.now + self.rng.u64(..30);
                self.settlements.push((time, index, grant, self.uses[index].len()));
            }
            self.uses[index].push((self.now, cost));
        }
    }

    fn run_other_callers(&mut self) {
        let now = self.now;
        for (_, index, grant, use_index) in self.settlements.extract_if(.., |open| open.0 <= now) {
            let permits = &mut self.uses[index][use_index].1;
            *permits = self.rng.u64(..*permits);
            smol::block_on(self.limits[index].settle_grant(grant, *permits));
        }
        if !self.scenario.is_uniform && self.rng.u16(..1_500) == 0 {
            let limit = &self.limits[self.rng.usize(..self.limits.len())];
            smol::block_on(limit.pause_grants(millis(self.rng.u64(..100))));
        }
        for index in 0..if self.scenario.has_pollers { self.limits.len() } else { 0 } {
            while let Ok(grants) = try_acquire_all_iter([(&self.limits[index], 1)]) {
                self.record_grants(&vec![(index, 1)], grants);
            }
        }
    }
}

fn run_scenario(scenario: Scenario) {
    let (mut rng, clock) = (Rng::with_seed(scenario.seed), ManualClock::new());
    let shapes: Vec<_> = (0..rng.usize(2..=4)).map(|_| Shape::generate_shape(&mut rng)).collect();
    let limits =
        shapes.iter().map(|shape| AnyLimiter::new(create_limit(*shape, &clock, rng.bool())));
    let (limits, uses) = (limits.collect(), vec![Vec::new(); shapes.len()]);
    let context = format!("{scenario:?}, {shapes:?}");
    let worker_count = rng.u64(1..=8);
    let mut simulation =
        Simulation { scenario, rng, shapes, limits, now: 0, uses, settlements: Vec::new() };
    let mut calls: Vec<_> = (0..worker_count).map(|_| simulation.start_call()).collect();
    // Each older waiter takes a turn, and pollers can take each limit away for a few more.
    let periods: u64 = simulation.shapes.iter().map(|shape| shape.period_millis).sum();
    let turn_count = if scenario.has_pollers { 2 * worker_count + 4 } else { worker_count + 2 };
    let (max_wait, max_poll_count) = (turn_count * periods, 40 + 10 * worker_count);
    for now in 0..DURATION_MILLIS {
        simulation.now = now;
        simulation.run_other_callers();
        if scenario.has_stalls {
            // Each settlement wakes a head, and here it can wait through many.
            calls.iter_mut().for_each(|call| call.poll_count = 0);
        }
        let mut is_awake = true;
        while std::mem::take(&mut is_awake) {
            simulation.rng.shuffle(&mut calls);
            for call in &mut calls {
                let was_polled = call.task.poll_if_woken();
                call.poll_count += u64::from(was_polled);
                assert!(call.poll_count <= max_poll_count, "too many polls at {now} ms, {context}");
                assert!(now - call.started_at <= max_wait, "starved at {now} ms, {context}");
                let result = call.task.result.take();
                is_awake |= was_polled || result.is_some() || call.cancel_at <= now;
                if let Some(result) = result {
                    simulation.record_grants(&call.costs, result.expect(&context));
                } else if call.cancel_at > now {
                    continue;
                }
                *call = simulation.start_call();
            }
        }
        let is_stall = scenario.has_stalls && simulation.rng.u8(..20) == 0;
        clock.advance(millis(if is_stall { simulation.rng.u64(..2_000) } else { 1 }));
        if scenario.has_stalls && simulation.rng.u16(..1_000) == 0 {
            std::mem::forget(simulation.start_call());
        }
    }
    if scenario.has_stalls {
        // Steps no longer give times.
        return;
    }
    for (shape, uses) in simulation.shapes.iter().zip(&simulation.uses) {
        shape.check_ceiling(uses, &context);
    }
    if scenario.is_uniform && !scenario.has_pollers {
        check_rate(&simulation.shapes, simulation.uses[0].len() as u64, &context);
    }
    drop(calls);
    clock.advance(Duration::from_secs(2));
    for limit in &simulation.limits {
        assert_eq!(smol::block_on(limit.get_status()).reset_after, Duration::ZERO, "{context}");
    }
}

/// Compares the waiters with one caller that tries all the limits at every step.
fn check_rate(shapes: &[Shape], grant_count: u64, context: &str) {
    let clock = ManualClock::new();
    let limits: Vec<_> = shapes.iter().map(|shape| create_limit(*shape, &clock, false)).collect();
    let mut expected = 0;
    for _ in 0..DURATION_MILLIS * 4 {
        while try_acquire_all_iter(limits.iter().map(|limit| (limit, 1))).is_ok() {
            expected += 1;
        }
        clock.advance(Duration::from_micros(250));
    }
    assert!(grant_count * 100 >= expected * 95, "{grant_count} of {expected}, {context}");
}

fn run_seeds(is_uniform: bool, has_pollers: bool, has_stalls: bool) {
    let seed_count = std::env::var("SEED_COUNT").map_or(25, |count| count.parse().unwrap());
    (0..seed_count)
        .for_each(|seed| run_scenario(Scenario { seed, is_uniform, has_pollers, has_stalls }));
}

#[test]
fn mixed_waiters_keep_ceilings_and_progress() {
    run_seeds(false, false, false);
}

#[test]
fn pollers_do_not_starve_waiters() {
    run_seeds(false, true, false);
    run_seeds(true, true, false);
}

#[test]
fn saturated_limits_give_their_rate() {
    run_seeds(true, false, false);
}

#[test]
fn stalls_and_leaks_cause_no_spin() {
    run_seeds(false, true, true);
}
