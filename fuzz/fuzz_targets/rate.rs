//! Whatever parses prints back, in any letter case, and makes working policies.
#![no_main]

use atomic_limiter::{LeakyBucket, Limiter, ManualClock, Rate, SmoothBursty, TokenBucket};

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(rate) = text.parse::<Rate>() {
        assert_eq!(rate.to_string().parse(), Ok(rate));
        assert_eq!(text.to_ascii_uppercase().parse(), Ok(rate));
        let policy = (TokenBucket::new(rate), LeakyBucket::new(rate), SmoothBursty::new(rate));
        assert!(
            Limiter::with_clock(policy, ManualClock::new()).try_acquire_n(rate.count()).is_ok()
        );
    }
});
