//! Threads share a sliding window, and a timeline shows who was granted when.
//!
//! `cargo run --release --example demo -- [PER_SECOND] [THREADS] [REQUESTS]`

use std::error::Error;
use std::sync::Mutex;
use std::time::Duration;

use atomic_limiter::{Clock, DefaultClock, Limiter, Rate, SlidingWindow};

const SECOND: u64 = 1_000_000_000;

fn parse_argument(index: usize, name: &str, default: u64, max_value: u64) -> Result<u64, String> {
    let Some(text) = std::env::args().nth(index) else { return Ok(default) };
    let number = text.trim().parse().ok().filter(|number| (1..=max_value).contains(number));
    number
        .ok_or_else(|| format!("{name} must be a whole number from 1 to {max_value}, not {text:?}"))
}

fn main() -> Result<(), Box<dyn Error>> {
    let per_second = parse_argument(1, "PER_SECOND", 6, 1_000_000)?;
    let threads = parse_argument(2, "THREADS", 4, 256)?;
    let requests = parse_argument(3, "REQUESTS", 50, 1_000_000)?;
    println!("{requests} requests from {threads} threads, at most {per_second} in any second\n");

    let limiter = Limiter::new(SlidingWindow::new(Rate::per_second(per_second)));
    let (start, grants) = (DefaultClock.now_nanos(), Mutex::new(Vec::new()));
    let run_thread = |thread: u64| {
        for _ in (thread..requests).step_by(threads as usize) {
            // The grant falls between these two timestamps.
            let (asked, answered) = loop {
                let asked = DefaultClock.now_nanos();
                match limiter.try_acquire() {
                    Ok(_) => break (asked, DefaultClock.now_nanos()),
                    Err(denied) => {
                        std::thread::sleep(denied.retry_after().unwrap_or(Duration::ZERO))
                    }
                }
            };
            let seconds = Duration::from_nanos(asked.saturating_sub(start)).as_secs_f64();
            println!(
                "{seconds:7.3} s  {}thread {thread}",
                "|         ".repeat(thread.min(8) as usize)
            );
            grants.lock().unwrap().push((asked, answered));
        }
    };
    std::thread::scope(|scope| {
        for thread in 0..threads {
            scope.spawn(move || run_thread(thread));
        }
    });

    let mut grants = grants.into_inner()?;
    grants.sort_unstable();
    let count_in_second = |first: usize| {
        let end = grants[first].0 + SECOND;
        let asked_in_time = grants[first..].iter().take_while(|(asked, _)| *asked < end);
        asked_in_time.filter(|(_, answered)| *answered < end).count()
    };
    println!(
        "\nThe most in any one second: {}",
        (0..grants.len()).map(count_in_second).max().unwrap_or(0)
    );
    Ok(())
}
