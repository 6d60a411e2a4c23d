//! Races scripts of calls, and compares what happens with every sequential order of them.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use under_loom::{Clock, Denied, Grant, KeyedLimiter, Limiter, Policy};

#[derive(Clone, Copy, Debug)]
pub enum Op {
    Acquire(u64),
    UpTo(u64),
    Reserve(u64),
    Available,
    /// Refunds this script's last grant, or else the set-up's.
    Refund,
    /// Moves the clock on by milliseconds.
    Advance(u64),
    /// Whatever the subject does besides: a change of policy, a reset, a call on another key.
    Other(u64),
}

/// Invisible to loom, so it orders nothing. A reading that races `Advance` touches the counter first.
#[derive(Clone, Default)]
pub struct ModelClock {
    now: Arc<AtomicU64>,
    racing: Option<Arc<loom::sync::atomic::AtomicU64>>,
    pub resolution: Duration,
}

impl Clock for ModelClock {
    fn now_nanos(&self) -> u64 {
        if let Some(order_counter) = &self.racing {
            order_counter.fetch_add(1, Relaxed);
        }
        self.now.load(Relaxed)
    }

    fn get_unix_time(&self) -> Option<Duration> {
        Some(Duration::from_nanos(self.now.load(Relaxed)))
    }

    fn get_resolution(&self) -> Duration {
        self.resolution
    }
}

pub trait Subject: 'static {
    fn reserve(&self, n: u64, max_wait: Duration) -> Result<Grant, Denied>;
    fn acquire_up_to(&self, n: u64) -> u64;
    fn count_available(&self) -> u64;
    fn refund(&self, grant: Grant);
    fn run_other(&self, n: u64) -> u64;
}

/// A limiter, and what `Op::Other` does with it.
pub struct Fixture<L, F>(pub L, pub F);

impl<P: Policy, F: Fn(&Limiter<P, ModelClock>, u64) -> u64 + 'static> Subject
    for Fixture<Limiter<P, ModelClock>, F>
{
    fn reserve(&self, n: u64, max_wait: Duration) -> Result<Grant, Denied> {
        self.0.reserve(n, max_wait)
    }
    fn acquire_up_to(&self, n: u64) -> u64 {
        self.0.try_acquire_up_to(n)
    }
    fn count_available(&self) -> u64 {
        self.0.available()
    }
    fn refund(&self, grant: Grant) {
        self.0.refund(grant);
    }
    fn run_other(&self, n: u64) -> u64 {
        self.1(&self.0, n)
    }
}

impl<
    P: Policy,
    S: std::hash::BuildHasher + 'static,
    F: Fn(&KeyedLimiter<u64, P, ModelClock, S>, u64) -> u64 + 'static,
> Subject for Fixture<KeyedLimiter<u64, P, ModelClock, S>, F>
{
    fn reserve(&self, n: u64, max_wait: Duration) -> Result<Grant, Denied> {
        self.0.reserve(&0, n, max_wait)
    }
    fn acquire_up_to(&self, n: u64) -> u64 {
        self.0.try_acquire_up_to(&0, n)
    }
    fn count_available(&self) -> u64 {
        self.0.available(&0)
    }
    fn refund(&self, grant: Grant) {
        self.0.refund(&0, grant);
    }
    fn run_other(&self, n: u64) -> u64 {
        self.1(&self.0, n)
    }
}

pub fn build_direct<P: Policy>(policy: P) -> impl Build {
    move |time| {
        Box::new(Fixture(Limiter::with_clock(policy, time), |_: &Limiter<P, _>, _: u64| 0u64))
            as Box<dyn Subject>
    }
}

pub trait Build: Fn(ModelClock) -> Box<dyn Subject> + Copy + Send + Sync + 'static {}
impl<F: Fn(ModelClock) -> Box<dyn Subject> + Copy + Send + Sync + 'static> Build for F {}

std::thread_local! {
    /// For models whose calls take too many steps to finish without a bound.
    pub static PREEMPTION_BOUND: std::cell::Cell<Option<usize>> = const { std::cell::Cell::new(None) };
}

/// Each script's results, then those of probes that reveal the final state.
pub type Outcome = Vec<Vec<u64>>;
pub type Scripts = &'static [&'static [Op]];
pub const REFUSED: u64 = u64::MAX;

struct Run {
    subject: Box<dyn Subject>,
    time: ModelClock,
    /// Touched before each call. loom would otherwise never try a call that only loads after
    /// another thread's load and swap.
    order_counter: Arc<loom::sync::atomic::AtomicU64>,
    /// One entry per script, then the set-up's.
    results: RefCell<Outcome>,
    grants: RefCell<Vec<Option<Grant>>>,
}

impl Run {
    fn new(build: impl Build, setup: &[Op], scripts: Scripts) -> Rc<Self> {
        let order_counter = Arc::new(loom::sync::atomic::AtomicU64::new(0));
        let racing = scripts
            .concat()
            .iter()
            .any(|op| matches!(op, Op::Advance(_)))
            .then(|| order_counter.clone());
        let time = ModelClock { racing, ..ModelClock::default() };
        let results = RefCell::new(vec![Vec::new(); scripts.len() + 1]);
        let grants = RefCell::new((0..=scripts.len()).map(|_| None).collect());
        let run =
            Rc::new(Self { subject: build(time.clone()), time, order_counter, results, grants });
        setup.iter().for_each(|op| run.run_op(scripts.len(), *op));
        run
    }

    fn run_op(&self, script: usize, op: Op) {
        let reserve = |n, max_wait| {
            self.subject.reserve(n, max_wait).map_or(REFUSED, |grant| {
                let delay = grant.delay().as_nanos() as u64;
                self.grants.borrow_mut()[script] = Some(grant);
                delay
            })
        };
        let result = match op {
            Op::Acquire(n) => reserve(n, Duration::ZERO),
            Op::Reserve(n) => reserve(n, Duration::MAX),
            Op::UpTo(n) => self.subject.acquire_up_to(n),
            Op::Available => self.subject.count_available(),
            Op::Other(n) => self.subject.run_other(n),
            Op::Advance(millis) => {
                self.time.now.fetch_add(millis * 1_000_000, Relaxed);
                0
            }
            Op::Refund => {
                let own = self.grants.borrow_mut()[script].take();
                let grant = own.or_else(|| self.grants.borrow_mut().last_mut()?.take());
                grant.map_or(REFUSED, |grant| {
                    self.subject.refund(grant);
                    0
                })
            }
        };
        self.results.borrow_mut()[script].push(result);
    }

    fn collect_outcome(&self) -> Outcome {
        let last = self.results.borrow().len() - 1;
        self.results.borrow_mut()[last].clear();
        for probe in [Op::Available, Op::Reserve(1), Op::Reserve(1), Op::Reserve(1)] {
            self.run_op(last, probe);
        }
        self.results.take()
    }
}

fn explore_schedules(
    preemptions: Option<usize>,
    run: impl Fn() -> Option<Outcome> + Send + Sync + 'static,
) -> BTreeSet<Outcome> {
    let outcomes = Arc::new(Mutex::new(BTreeSet::new()));
    let mut model = loom::model::Builder::new();
    // A run that a cap cuts short would look like a pass.
    (model.preemption_bound, model.max_permutations, model.max_duration) =
        (preemptions, None, None);
    model.max_branches = 50_000;
    let sink = outcomes.clone();
    model.check(move || {
        let outcome = run();
        sink.lock().unwrap().extend(outcome);
    });
    Arc::into_inner(outcomes).unwrap().into_inner().unwrap()
}

fn list_orders(remaining: &mut [usize], order: &mut Vec<usize>, all: &mut Vec<Vec<usize>>) {
    if remaining.iter().all(|remaining| *remaining == 0) {
        all.push(order.clone());
    }
    for script in 0..remaining.len() {
        if remaining[script] > 0 {
            remaining[script] -= 1;
            order.push(script);
            list_orders(remaining, order, all);
            order.pop();
            remaining[script] += 1;
        }
    }
}

pub fn collect_sequential(
    build: impl Build,
    setup: &'static [Op],
    scripts: Scripts,
) -> BTreeSet<Outcome> {
    let mut all = Vec::new();
    list_orders(
        &mut scripts.iter().map(|script| script.len()).collect::<Vec<_>>(),
        &mut Vec::new(),
        &mut all,
    );
    let in_order = |order: Vec<usize>| {
        explore_schedules(None, move || {
            let run = Run::new(build, setup, scripts);
            let mut ops: Vec<_> = scripts.iter().map(|script| script.iter()).collect();
            order.iter().for_each(|&script| run.run_op(script, *ops[script].next().unwrap()));
            Some(run.collect_outcome())
        })
    };
    all.into_iter().flat_map(in_order).collect()
}

pub fn collect_racing(
    build: impl Build,
    setup: &'static [Op],
    scripts: Scripts,
) -> BTreeSet<Outcome> {
    explore_schedules(PREEMPTION_BOUND.get().or((scripts.len() > 2).then_some(3)), move || {
        let run = Run::new(build, setup, scripts);
        let calls = |script: usize| {
            let run = run.clone();
            move || {
                for op in scripts[script] {
                    run.order_counter.fetch_add(1, Relaxed);
                    run.run_op(script, *op);
                }
            }
        };
        // Each thread costs loom a fresh stack in every schedule, so this one runs a script too.
        let threads: Vec<_> = (1..scripts.len()).map(calls).map(loom::thread::spawn).collect();
        calls(0)();
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        Some(run.collect_outcome())
    })
}

/// Every outcome matches a sequential order, and every sequential outcome is reached.
#[track_caller]
pub fn check_race(build: impl Build, setup: &'static [Op], scripts: Scripts) {
    assert_eq!(
        collect_racing(build, setup, scripts),
        collect_sequential(build, setup, scripts),
        "{setup:?} then {scripts:?}"
    );
}

/// Holds the first script's one call before each of its steps, while the second runs to its end.
#[track_caller]
pub fn check_held(build: impl Build, setup: &'static [Op], scripts: Scripts) {
    let allowed = collect_sequential(build, setup, scripts);
    for step in 0.. {
        let outcomes = explore_schedules(None, move || {
            let run = Run::new(build, setup, scripts);
            let other = run.clone();
            let racing_calls = move || scripts[1].iter().for_each(|op| other.run_op(1, *op));
            loom::hold_before(step, racing_calls, || run.run_op(0, scripts[0][0]))
                .map(|()| run.collect_outcome())
        });
        if outcomes.is_empty() {
            return assert!(step > 0, "the call took no step");
        }
        assert!(
            outcomes.is_subset(&allowed),
            "step {step} of {scripts:?}: {outcomes:?} is not in {allowed:?}"
        );
    }
}
