//! An API client that stays under two limits: evenly spaced calls, and a quota.
//!
//! `cargo run --example paced_client --features tokio`

use std::sync::Arc;
use std::time::{Duration, Instant};

use atomic_limiter::{Denied, LeakyBucket, Limiter, Rate, SlidingWindow};

struct Client {
    limiter: Limiter<(LeakyBucket, SlidingWindow)>,
}

impl Client {
    async fn fetch_page(&self, page: u32) -> Result<String, Denied> {
        self.limiter.acquire_timeout(1, Duration::from_secs(3)).await?;
        Ok(format!("fetched page {page}"))
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let pace = LeakyBucket::new(Rate::per_second(10));
    let quota = SlidingWindow::new(Rate::new(5, Duration::from_secs(2)));
    let client = Arc::new(Client { limiter: Limiter::new((pace, quota)) });

    let (start, mut tasks) = (Instant::now(), tokio::task::JoinSet::new());
    for page in 1..=12 {
        let client = Arc::clone(&client);
        tasks.spawn(async move {
            let outcome = client
                .fetch_page(page)
                .await
                .unwrap_or_else(|denied| format!("page {page}: {denied}"));
            println!("{:5.2} s  {outcome}", start.elapsed().as_secs_f64());
        });
    }
    tasks.join_all().await;
}
