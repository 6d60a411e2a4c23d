//! Copies standard input to standard output at a limited rate.
//!
//! `head -c 3000000 /dev/zero | cargo run --example throttled_copy -- "2 MB/s" | wc -c`

use std::error::Error;
use std::io::{self, Write};
use std::time::Instant;

use atomic_limiter::adapter::ThrottledIo;
use atomic_limiter::{LeakyBucket, Limiter};

fn main() -> Result<(), Box<dyn Error>> {
    let rate = std::env::args().nth(1).as_deref().unwrap_or("1 MiB/s").parse()?;
    let mut output = ThrottledIo::new(io::stdout().lock(), Limiter::new(LeakyBucket::new(rate)));
    let start = Instant::now();
    let byte_count = io::copy(&mut io::stdin().lock(), &mut output)?;
    output.flush()?;
    eprintln!("{byte_count} bytes in {:.2?}", start.elapsed());
    Ok(())
}
