//! Limits a command-line tool to 5 runs in any minute, also when several start at once.
//!
//! `cargo run --features serde --example command_quota -- STATE.json`

use std::error::Error;
use std::fs::File;

use atomic_limiter::{Limiter, Rate, SlidingWindow};

fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args().nth(1).ok_or("give the path of a file for the state")?;
    let lock_file = File::create(format!("{path}.lock"))?;
    // From Rust 1.89 on, `lock_file.lock()` needs no crate.
    fs4::FileExt::lock(&lock_file)?;

    let limiter = Limiter::new(SlidingWindow::new(Rate::per_minute(5)));
    if std::fs::exists(&path)? {
        limiter.restore_snapshot(serde_json::from_slice(&std::fs::read(&path)?)?)?;
    }
    limiter.try_acquire().map_err(|denied| denied.to_string())?;
    let temporary_path = format!("{path}.tmp");
    std::fs::write(&temporary_path, serde_json::to_vec(&limiter.create_snapshot())?)?;
    std::fs::rename(temporary_path, path)?;
    drop(lock_file);

    println!("running, with {} left", limiter.available());
    Ok(())
}
