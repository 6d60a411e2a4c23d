use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use under_loom::{Grant, Limiter, ManualClock, Rate, TokenBucket};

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
