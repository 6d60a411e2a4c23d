use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use under_loom::{Denied, Grant, Limiter, ManualClock, Rate, Status, TokenBucket, acquire_all};

#[test]
fn waiter_racing_set_policy_gets_new_rate() {
    loom::model(|| {
        let clock = ManualClock::new();
        let limiter =
            Rc::new(Limiter::with_clock(TokenBucket::new(Rate::per_hour(1)), clock.clone()));
        limiter.try_acquire().unwrap();
        let other = limiter.clone();
        let change =
            loom::thread::spawn(move || other.set_policy(TokenBucket::new(Rate::per_second(1))));
        let mut context = Context::from_waker(Waker::noop());
        let mut waiter = pin!(limiter.acquire(1));
        assert!(waiter.as_mut().poll(&mut context).is_pending());
        change.join().unwrap();
        clock.advance(Duration::from_secs(1));
        assert!(matches!(waiter.poll(&mut context), Poll::Ready(Ok(_))));
        assert_eq!(limiter.available(), 0);
    });
}

struct WakeFlag(AtomicBool);

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

/// Races the first poll of a waiter for one permit with `rival`, on a bucket of 1 an hour whose two
/// permits `rival` holds. After `hours`, the waiter must have been woken, and be granted.
fn check_waiter(hours: u64, rival: fn(&Limiter<TokenBucket, ManualClock>, Grant)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(move || {
        let (clock, flag) = (ManualClock::new(), Arc::new(WakeFlag(false.into())));
        let limiter = Rc::new(Limiter::with_clock(
            TokenBucket::new(Rate::per_hour(1)).with_burst(2),
            clock.clone(),
        ));
        let (grant, other, waker) =
            (limiter.try_acquire_n(2).unwrap(), limiter.clone(), Waker::from(flag.clone()));
        let thread = loom::thread::spawn(move || rival(&other, grant));
        let mut waiter = pin!(limiter.acquire(1));
        let mut result = waiter.as_mut().poll(&mut Context::from_waker(&waker));
        thread.join().unwrap();
        for step in [0, hours * 3_600] {
            assert!(step == 0 || result.is_pending());
            clock.advance(Duration::from_secs(step));
            if result.is_pending() && flag.0.swap(false, Relaxed) {
                result = waiter.as_mut().poll(&mut Context::from_waker(&waker));
            }
        }
        assert!(matches!(result, Poll::Ready(Ok(_))));
    });
}

#[test]
fn racing_refund_reaches_waiter() {
    check_waiter(0, |limiter, grant| limiter.refund(grant));
}

#[test]
fn racing_cancel_loses_no_wake_up() {
    check_waiter(1, |limiter, _| {
        assert!(pin!(limiter.acquire(2)).poll(&mut Context::from_waker(Waker::noop())).is_pending())
    });
}

#[test]
fn racing_pause_holds_waiter() {
    check_waiter(5, |limiter, _| limiter.pause_grants(Duration::from_secs(5 * 3_600)));
}

type Bucket = Limiter<TokenBucket, ManualClock>;

const HOUR: Duration = Duration::from_secs(3_600);

/// A call of `acquire_all`, which is polled only when it has been woken.
struct JointCall {
    future: Pin<Box<dyn Future<Output = Result<[Grant; 2], Denied>>>>,
    flag: Arc<WakeFlag>,
    is_granted: bool,
}

impl JointCall {
    fn new(buckets: &Rc<[Bucket; 2]>, first_index: usize) -> Self {
        let buckets = Rc::clone(buckets);
        let future = async move {
            acquire_all([(&buckets[first_index], 1), (&buckets[1 - first_index], 1)]).await
        };
        Self { future: Box::pin(future), flag: Arc::new(WakeFlag(true.into())), is_granted: false }
    }

    fn poll_if_woken(&mut self) -> bool {
        let is_woken = !self.is_granted && self.flag.0.swap(false, Relaxed);
        if is_woken {
            let waker = Waker::from(self.flag.clone());
            let result = self.future.as_mut().poll(&mut Context::from_waker(&waker));
            self.is_granted = result.map(Result::unwrap).is_ready();
        }
        is_woken
    }
}

/// Returns how many have been granted. It fails if they keep waking each other.
fn run_calls(calls: &mut [JointCall]) -> usize {
    let is_idle =
        |_: &u8| calls.iter_mut().map(|call| u8::from(call.poll_if_woken())).sum::<u8>() == 0;
    assert!((0..6).find(is_idle).is_some(), "livelock");
    calls.iter().filter(|call| call.is_granted).count()
}

/// Runs `check` on two drained buckets of 1 an hour.
fn check_joint_waiters(check: fn(Rc<[Bucket; 2]>, ManualClock)) {
    let mut model = loom::model::Builder::new();
    (model.preemption_bound, model.max_branches) = (Some(2), 10_000);
    model.check(move || {
        let clock = ManualClock::new();
        let buckets = [(); 2]
            .map(|()| Limiter::with_clock(TokenBucket::new(Rate::per_hour(1)), clock.clone()));
        buckets.iter().for_each(|bucket| _ = bucket.try_acquire().unwrap());
        check(Rc::new(buckets), clock);
    });
}

#[test]
fn joint_waiters_in_opposite_orders_are_served_in_turn() {
    check_joint_waiters(|buckets, clock| {
        let (mut first, mut second) = (JointCall::new(&buckets, 0), JointCall::new(&buckets, 1));
        let thread = loom::thread::spawn(move || (second.poll_if_woken(), second).1);
        first.poll_if_woken();
        let mut calls = [first, thread.join().unwrap()];
        for granted_count in 0..=2 {
            assert_eq!(run_calls(&mut calls), granted_count);
            clock.advance(HOUR);
        }
    });
}

#[test]
fn joint_waiter_racing_cancel_gets_the_permits() {
    check_joint_waiters(|buckets, clock| {
        let (mut first, mut calls) = (JointCall::new(&buckets, 0), [JointCall::new(&buckets, 1)]);
        first.poll_if_woken();
        let thread = loom::thread::spawn(move || drop(first));
        calls[0].poll_if_woken();
        thread.join().unwrap();
        assert_eq!(run_calls(&mut calls), 0);
        clock.advance(HOUR);
        assert_eq!(run_calls(&mut calls), 1);
    });
}

#[test]
fn joint_waiter_racing_pause_is_charged_all_or_nothing() {
    check_joint_waiters(|buckets, clock| {
        let (mut calls, paused) = ([JointCall::new(&buckets, 0)], Rc::clone(&buckets));
        calls[0].poll_if_woken();
        clock.advance(HOUR);
        let thread = loom::thread::spawn(move || paused[1].pause_grants(9 * HOUR));
        calls[0].poll_if_woken();
        thread.join().unwrap();
        let granted_count = run_calls(&mut calls) as u64;
        assert_eq!(buckets[0].available(), 1 - granted_count);
        clock.advance(9 * HOUR);
        assert_eq!(run_calls(&mut calls), 1);
    });
}

#[test]
fn server_status_racing_end_of_pause_holds() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.check(|| {
        let clock = ManualClock::new();
        let limiter =
            Rc::new(Limiter::with_clock(TokenBucket::new(Rate::per_hour(9)), clock.clone()));
        limiter.pause_grants(HOUR);
        let (grant, other) = (limiter.reserve(1, HOUR).unwrap(), limiter.clone());
        clock.advance(HOUR);
        let thread = loom::thread::spawn(move || other.try_acquire().is_ok());
        limiter.apply_server_status(&grant, Status { limit: 9, remaining: 0, reset_after: HOUR });
        thread.join().unwrap();
        assert_eq!(limiter.try_acquire().unwrap_err().retry_after(), Some(HOUR));
    });
}
