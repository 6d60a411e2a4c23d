//! Throttles failed logins: 5 in 15 minutes per account, and refunds successes.
//!
//! `cargo run --example logins --features keyed`

use std::time::Duration;

use atomic_limiter::{Denied, KeyedLimiter, Rate, SlidingWindow};

fn log_in(
    attempts: &KeyedLimiter<String, SlidingWindow>,
    account: &str,
    password: &str,
) -> Result<bool, Denied> {
    // One account must be one key, however it is typed.
    let account = account.trim().to_lowercase();
    // Charging first keeps parallel guesses from all passing before any of them has failed.
    let grant = attempts.try_acquire(&account)?;
    let is_correct = password == "correct horse";
    if is_correct {
        // Unlike a reset, this leaves an attacker's failures in place.
        attempts.refund(&account, grant);
    }
    Ok(is_correct)
}

fn main() {
    let attempts =
        KeyedLimiter::new(SlidingWindow::new(Rate::new(5, Duration::from_secs(15 * 60))));
    let ann = ["wrong", "wrong", "correct horse"].map(|password| ("ann", password));
    for (account, password) in ann.into_iter().chain([("bob", "guess"); 7]) {
        match log_in(&attempts, account, password) {
            Ok(true) => println!("{account}: welcome"),
            Ok(false) => {
                println!("{account}: wrong password, {} tries left", attempts.available(account))
            }
            Err(denied) => println!("{account}: {denied}"),
        }
    }
}
