//! A crawler with a global limit and one for each host. A slow host delays no other.
//!
//! `cargo run --example crawler --features keyed,tokio`

use std::time::Instant;

use atomic_limiter::{Denied, KeyedLimiter, LeakyBucket, Limiter, Rate, acquire_all};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Denied> {
    let global = Limiter::new(LeakyBucket::new(Rate::per_second(20)));
    let hosts: KeyedLimiter<String, _> = KeyedLimiter::new(LeakyBucket::new(Rate::per_second(10)));
    // As from a crawl delay in its robots.txt.
    hosts.select_key("slow.example").set_policy(LeakyBucket::new(Rate::per_second(2)));

    let start = Instant::now();
    let fetch_page = async |(host, page): (&str, u32)| {
        acquire_all([(&global, 1), (&hosts.select_key(host), 1)]).await?;
        println!("{:.2} s  {host}/{page}", start.elapsed().as_secs_f64());
        Ok(())
    };
    let pages = ["slow.example", "a.example", "b.example"]
        .into_iter()
        .flat_map(|host| (1..=3).map(move |page| (host, page)));
    futures::future::try_join_all(pages.map(fetch_page)).await.map(drop)
}
