//! `ThrottledIo` through each of its four traits.

use std::io::{self, Read, Write};
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use atomic_limiter::adapter::ThrottledIo;
use atomic_limiter::*;
use fastrand::Rng;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};

use crate::support::{Task, create_limiter, millis};

const SECOND: u64 = 1_000_000_000;

/// A clock that jumps to each deadline.
#[derive(Clone, Default)]
struct JumpingClock(Arc<AtomicU64>);

impl Clock for JumpingClock {
    fn now_nanos(&self) -> u64 {
        self.0.load(Relaxed)
    }

    fn block_until(&self, deadline: u64) {
        self.0.fetch_max(deadline, Relaxed);
    }
}

impl Timer for JumpingClock {
    async fn sleep_until(&self, deadline: u64) {
        self.block_until(deadline);
    }
}

/// An endless source and sink, which moves at most `max_length` bytes at once and counts them.
struct Endpoint {
    max_length: usize,
    byte_count: u64,
}

impl Endpoint {
    fn new(max_length: usize) -> Self {
        Self { max_length, byte_count: 0 }
    }

    fn move_bytes(&mut self, length: usize) -> usize {
        self.byte_count += length.min(self.max_length) as u64;
        length.min(self.max_length)
    }
}

impl Read for Endpoint {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(self.move_bytes(buffer.len()))
    }
}

impl Write for Endpoint {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        Ok(self.move_bytes(buffer.len()))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl AsyncRead for Endpoint {
    fn poll_read(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let length = self.move_bytes(buffer.remaining());
        buffer.advance(length);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Endpoint {
    fn poll_write(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        buffer: &[u8],
    ) -> Poll<io::Result<usize>> {
        Poll::Ready(Ok(self.move_bytes(buffer.len())))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

#[derive(Clone, Copy, Debug)]
enum Interface {
    Read,
    Write,
    AsyncRead,
    AsyncWrite,
}

const INTERFACES: [Interface; 4] =
    [Interface::Read, Interface::Write, Interface::AsyncRead, Interface::AsyncWrite];

async fn move_bytes<'a>(
    interface: Interface,
    io: &mut ThrottledIo<'a, Endpoint, impl RateLimiter + 'a>,
    buffer: &mut [u8],
) -> u64 {
    let result = match interface {
        Interface::Read => Read::read(io, buffer),
        Interface::Write => Write::write(io, buffer),
        Interface::AsyncRead => AsyncReadExt::read(io, buffer).await,
        Interface::AsyncWrite => AsyncWriteExt::write(io, buffer).await,
    };
    assert!(matches!(result, Ok(1..)), "{result:?} from {interface:?}");
    result.unwrap() as u64
}

/// A policy, its bytes in a second, and how far it may be ahead of that rate.
#[derive(Clone, Copy, Debug)]
struct Limit {
    policy: AnyPolicy,
    rate: u64,
    burst: u64,
}

fn create_limits(count: u64) -> [Limit; 8] {
    let (rate, chunk) = (Rate::per_second(count), count / 100 + 1);
    let limits: [(AnyPolicy, _); 8] = [
        (TokenBucket::new(rate).into(), count),
        (TokenBucket::new(rate).with_burst(chunk).into(), chunk),
        (SlidingWindow::new(rate).into(), count),
        (FixedWindow::new(rate).into(), 2 * count),
        (LeakyBucket::new(rate).into(), chunk),
        (LeakyBucket::new(rate).with_queue(count / 250 + 1).into(), chunk),
        (SmoothBursty::new(rate).into(), count + chunk),
        (SmoothWarmingUp::new(rate, millis(200)).into(), chunk),
    ];
    limits.map(|(policy, burst)| Limit { policy, rate: count, burst })
}

/// `moves` are times and byte counts.
fn check_ceiling(limit: Limit, moves: &[(u64, u64)], context: &str) {
    // The most by which any span that ends with this move is ahead of the rate, in bytes × ns.
    let (mut excess, mut last_time) = (0u64, 0);
    for &(time, byte_count) in moves {
        excess = excess.saturating_sub((time - last_time) * limit.rate) + byte_count * SECOND;
        last_time = time;
        assert!(
            excess <= (limit.burst + 1) * SECOND,
            "{} bytes ahead at {time} ns, {context}",
            excess / SECOND
        );
    }
}

#[test]
fn every_interface_keeps_to_every_tuple_through_changes() {
    let seed_count = std::env::var("SEED_COUNT").map_or(96, |count| count.parse().unwrap());
    for seed in 0..seed_count {
        let (mut rng, clock) = (Rng::with_seed(seed), JumpingClock::default());
        let mut generate_limits = |index: u64| {
            let count = 10u64.pow(rng.u32(1..6)) * rng.u64(1..10);
            [
                create_limits(count)[index as usize % 8],
                create_limits(count * rng.u64(2..50))[rng.usize(..8)],
            ]
        };
        let (interface, phases) = (
            INTERFACES[seed as usize % 4],
            [generate_limits(seed / 4), generate_limits(seed / 12)],
        );
        let limiter =
            Limiter::with_clock((phases[0][0].policy, phases[0][1].policy), clock.clone());
        let mut io = ThrottledIo::new(Endpoint::new(usize::MAX >> (rng.u32(..3) * 26)), &limiter);
        let (mut buffer, mut total) = (vec![0; 1 << 20], 0);
        for limits in phases {
            let context = format!("seed {seed}, {interface:?}, {limits:?}");
            limiter.set_policy((limits[0].policy, limits[1].policy));
            // Debt and a window's history from the policy before.
            clock.block_until(
                clock.now_nanos() + limiter.get_status().reset_after.as_nanos() as u64,
            );
            let (start, mut moves) = (clock.now_nanos(), Vec::new());
            while clock.now_nanos() < start + 5 * SECOND {
                let length = 1 << rng.u32(6..=20);
                let byte_count =
                    smol::block_on(move_bytes(interface, &mut io, &mut buffer[..length]));
                moves.push((clock.now_nanos(), byte_count));
                total += byte_count;
                assert_eq!(io.get_ref().byte_count, total, "{context}");
            }
            limits.iter().for_each(|limit| check_ceiling(*limit, &moves, &context));
            let byte_count: u64 = moves.iter().map(|(_, byte_count)| byte_count).sum();
            // A window opens all at once, and a warming-up member cools while it is closed.
            assert!(byte_count >= 3 * limits[0].rate, "{byte_count} bytes, {context}");
        }
    }
}

#[test]
fn single_transfer_gets_the_rate_in_small_chunks() {
    for (limit, interface) in create_limits(40_000)
        .into_iter()
        .flat_map(|limit| INTERFACES.map(|interface| (limit, interface)))
    {
        let (clock, mut buffer) = (JumpingClock::default(), vec![0; 1 << 20]);
        let limiter = Limiter::with_clock(limit.policy, clock.clone());
        let mut io = ThrottledIo::new(Endpoint::new(usize::MAX), &limiter);
        while clock.now_nanos() < 10 * SECOND {
            let byte_count = smol::block_on(move_bytes(interface, &mut io, &mut buffer));
            assert!(
                clock.now_nanos() == 0 || byte_count <= 625,
                "{byte_count} bytes, {limit:?}, {interface:?}"
            );
        }
        let byte_count = io.get_ref().byte_count;
        assert!(
            (392_000..=400_625 + limit.burst).contains(&byte_count),
            "{byte_count} bytes, {limit:?}, {interface:?}"
        );
    }
}

/// The bytes that one transfer with a buffer of 1 MiB has moved when `duration` has passed.
fn count_moved_bytes(policy: impl Policy, interface: Interface, duration: u64) -> u64 {
    let (clock, mut buffer) = (JumpingClock::default(), vec![0; 1 << 20]);
    let limiter = Limiter::with_clock(policy, clock.clone());
    let mut io = ThrottledIo::new(Endpoint::new(usize::MAX), &limiter);
    while clock.now_nanos() < duration {
        smol::block_on(move_bytes(interface, &mut io, &mut buffer));
    }
    io.get_ref().byte_count
}

#[test]
fn two_rates_both_hold() {
    let (fast, slow) = (Rate::per_second(4_000), TokenBucket::new(Rate::per_minute(100_000)));
    for interface in INTERFACES {
        let counts = [
            count_moved_bytes((LeakyBucket::new(fast), slow), interface, 42 * SECOND),
            count_moved_bytes((TokenBucket::new(fast), slow), interface, 42 * SECOND),
        ];
        assert!(counts.iter().all(|count| (167_000..=170_100).contains(count)), "{counts:?}");
    }
}

#[test]
fn small_queue_does_not_change_rate() {
    let policy = LeakyBucket::new(Rate::per_second(1_000_000)).with_queue(4_096);
    for interface in INTERFACES {
        let count = count_moved_bytes(policy, interface, 10 * SECOND);
        assert!((10_000_000..=10_020_000).contains(&count), "{count} bytes, {interface:?}");
    }
}

/// Runs a transfer for each buffer length, and calls `step` with the time in ms. Returns their moves.
fn run_transfers<P: Policy>(
    (limiter, clock): &(Limiter<P, ManualClock>, ManualClock),
    transfers: &[(Interface, usize)],
    duration: u64,
    step: impl Fn(u64),
) -> Vec<Vec<(u64, u64)>> {
    let moves: Vec<_> = transfers.iter().map(|_| Mutex::new(Vec::new())).collect();
    let mut tasks: Vec<Task<'_, ()>> = Vec::new();
    for (&(interface, length), moves) in transfers.iter().zip(&moves) {
        tasks.push(Task::spawn_task(async move {
            let (mut io, mut buffer) =
                (ThrottledIo::new(Endpoint::new(usize::MAX), limiter), vec![0; length]);
            loop {
                let byte_count = move_bytes(interface, &mut io, &mut buffer).await;
                moves.lock().unwrap().push((clock.now_nanos(), byte_count));
            }
        }));
    }
    for now in 1..=duration {
        clock.advance(millis(1));
        step(now);
        while tasks.iter_mut().map(|task| u8::from(task.poll_if_woken())).sum::<u8>() > 0 {}
    }
    drop(tasks);
    moves.into_iter().map(|moves| moves.into_inner().unwrap()).collect()
}

#[test]
fn transfers_get_equal_bytes_whatever_their_buffers() {
    use Interface::{AsyncRead, AsyncWrite};
    let transfers = [
        (AsyncWrite, 1 << 20),
        (AsyncWrite, 1 << 14),
        (AsyncWrite, 500),
        (AsyncRead, 1 << 20),
        (AsyncRead, 900),
    ];
    for limit in create_limits(1_000_000) {
        let moves = run_transfers(&create_limiter(limit.policy), &transfers, 5_999, |_| {});
        // The first transfer has found the limit unused.
        let count_bytes = |moves: &Vec<(u64, u64)>| {
            moves.iter().filter(|(time, _)| *time >= SECOND).map(|(_, count)| count).sum()
        };
        let counts: Vec<u64> = moves.iter().map(count_bytes).collect();
        assert!(
            counts.iter().all(|count| (900_000..1_100_000).contains(count)),
            "{counts:?}, {limit:?}"
        );
        let mut moves = moves.concat();
        moves.sort_unstable();
        // The queue makes up for a timer that is up to 2 ms late.
        check_ceiling(Limit { burst: limit.burst + 2_000, ..limit }, &moves, &format!("{limit:?}"));
    }
}

#[test]
fn pending_transfer_continues_at_new_rate() {
    for (index, interface) in
        (0..8).flat_map(|index| [(index, Interface::AsyncRead), (index, Interface::AsyncWrite)])
    {
        let [fast, slow] = [100_000, 10].map(|count| create_limits(count)[index]);
        let limiter = create_limiter(fast.policy);
        let change_policy = |now| {
            if now == 1_505 {
                limiter.0.set_policy(slow.policy)
            }
        };
        let mut moves =
            run_transfers(&limiter, &[(interface, 1 << 20)], 8_000, change_policy).concat();
        moves.retain(|(time, _)| *time > 1_505_000_000);
        check_ceiling(slow, &moves, &format!("{slow:?}"));
        assert!(moves.iter().map(|(_, count)| count).sum::<u64>() >= 40, "{moves:?}, {slow:?}");
    }
}

#[test]
fn pending_write_larger_than_new_burst_is_split() {
    let (limiter, clock) = create_limiter(TokenBucket::new(Rate::per_second(100)));
    limiter.try_acquire_n(100).unwrap();
    let mut io = ThrottledIo::new(Endpoint::new(usize::MAX), &limiter);
    let mut task = Task::spawn_task(AsyncWriteExt::write_all(&mut io, &[0; 20]));
    limiter.set_policy(TokenBucket::new(Rate::per_second(10)));
    while task.result.is_none() {
        clock.advance(millis(10));
        while task.poll_if_woken() {}
    }
    assert!(matches!(task.result, Some(Ok(()))));
    assert!((1_900..=2_100).contains(&(clock.now_nanos() / 1_000_000)), "{clock:?}");
}

#[test]
fn transfers_share_lowered_rate() {
    for index in 0..8 {
        let [fast, slow] = [10_000_000, 10_000].map(|count| create_limits(count)[index]);
        let limiter = create_limiter(fast.policy);
        let change_policy = |now| {
            if now == 1_505 {
                limiter.0.set_policy(slow.policy)
            }
        };
        for moves in
            run_transfers(&limiter, &[(Interface::AsyncWrite, 1 << 20); 2], 6_999, change_policy)
        {
            let count: u64 =
                moves.iter().filter(|(time, _)| *time >= 3 * SECOND).map(|(_, count)| count).sum();
            assert!((18_000..22_000).contains(&count), "{count}, {slow:?}");
        }
    }
}

#[test]
fn abandoned_writes_do_not_resume_on_old_grants() {
    let (limiter, clock) = create_limiter(SlidingWindow::new(Rate::per_second(100_000)));
    limiter.try_acquire_n(100_000).unwrap();
    let mut writers: Vec<_> =
        (0..50).map(|_| ThrottledIo::new(Endpoint::new(usize::MAX), &limiter)).collect();
    let mut count_ready = || {
        let context = &mut Context::from_waker(std::task::Waker::noop());
        writers
            .iter_mut()
            .map(|writer| Pin::new(writer).poll_write(context, &[0; 4_096]))
            .filter(Poll::is_ready)
            .count()
    };
    assert_eq!(count_ready(), 0);
    clock.advance(millis(1_000));
    limiter.acquire_blocking(1).unwrap();
    clock.advance(millis(60_000));
    limiter.try_acquire_n(100_000).unwrap();
    assert_eq!(count_ready(), 0);
}

#[test]
fn closed_limit_holds_transfer_until_reset() {
    let limiter = create_limiter(TokenBucket::new(Rate::per_second(1_000)));
    limiter.0.pause_grants(Duration::MAX);
    let reset = |now| {
        if now == 2_500 {
            limiter.0.reset()
        }
    };
    let moves = run_transfers(&limiter, &[(Interface::AsyncWrite, 100)], 3_100, reset).concat();
    assert!((2_500_000_000..=3 * SECOND).contains(&moves[0].0), "{:?}", moves[0]);
}

#[test]
fn blocked_threads_get_equal_bytes() {
    let (limiter, clock) = create_limiter(LeakyBucket::new(Rate::per_second(100_000)));
    let (counts, is_done) = ([0; 3].map(AtomicU64::new), std::sync::atomic::AtomicBool::new(false));
    std::thread::scope(|scope| {
        let transfers =
            [(Interface::Write, 1 << 20), (Interface::Write, 2_000), (Interface::Read, 1 << 16)];
        let threads = std::iter::zip(transfers, &counts).map(|((interface, length), count)| {
            let (limiter, is_done) = (&limiter, &is_done);
            scope.spawn(move || {
                let (mut io, mut buffer) =
                    (ThrottledIo::new(Endpoint::new(usize::MAX), limiter), vec![0; length]);
                while !is_done.load(Relaxed) {
                    count.fetch_add(
                        smol::block_on(move_bytes(interface, &mut io, &mut buffer)),
                        Relaxed,
                    );
                }
            })
        });
        let threads: Vec<_> = threads.collect();
        while threads.iter().any(|thread| !thread.is_finished()) {
            // Time moves only while all three are queued, which a fourth caller's advice shows.
            let probe = limiter
                .acquire_blocking_timeout(1, Duration::ZERO)
                .map(|grant| limiter.refund(grant));
            let is_queued = probe.is_err_and(|denied| denied.retry_after() > Some(millis(30)));
            is_done.store(clock.now_nanos() >= 3 * SECOND, Relaxed);
            if is_queued || is_done.load(Relaxed) {
                clock.advance(millis(10));
            }
            std::thread::yield_now();
        }
    });
    let counts = counts.map(AtomicU64::into_inner);
    assert!(counts.iter().all(|count| (95_000..110_000).contains(count)), "{counts:?}");
}
