use std::time::Duration;

use atomic_limiter::{Rate, SlidingWindow, SmoothWarmingUp, TokenBucket};

use crate::support::millis;

#[test]
fn parse_accepts_common_spellings() {
    let cases: [(&[&str], u64, u64); 13] = [
        (
            &[
                "100/s",
                "100 / sec",
                " 100 PER Second\r\n",
                "100r/s",
                "100 req/s",
                "100rps",
                "100.0/1s",
                "100 a second",
            ],
            100,
            1_000,
        ),
        (
            &["6000 per minute", "6_000/min", "6 000/m", "6k/M", "6000 requests every 60 s"],
            6_000,
            60_000,
        ),
        (&["10 MiB/s", "10mib/s", "10 mebibytes per second"], 10 << 20, 1_000),
        (&["10MB/s", "10_000 kB/s", "0.01 GB/s"], 10_000_000, 1_000),
        (&["625 kbytes/second", "625000 bytes/second", "625000 B/s"], 625_000, 1_000),
        (&["500-H"], 500, 3_600_000),
        (&["5 login attempts per 15 minutes"], 5, 900_000),
        (&["5/10m", "5 per 10 minutes"], 5, 600_000),
        (&["1/250ms", "1/0.25s"], 1, 250),
        (&["0.5/s", ".5/s", "0.500/s"], 1, 2_000),
        (&["1_000/hour"], 1_000, 3_600_000),
        (&["10000/day"], 10_000, 86_400_000),
        (&["3/1h 30m", "3/1.5h"], 3, 5_400_000),
    ];
    for (texts, count, period) in cases {
        texts.iter().for_each(|text| {
            assert_eq!(text.parse(), Ok(Rate::new(count, millis(period))), "{text:?}")
        });
    }
}

#[test]
fn parse_error_names_cause_and_valid_form() {
    let long = "1".repeat(1 << 20);
    let cases = [
        ("1,000/s", "comma"),
        ("60,1", "no time unit"),
        ("200 per day, 50 per hour", "several rates"),
        ("10/s;100/m", "several rates"),
        ("10 Mbit/s", "not bits"),
        ("10 Mbps", "not bits"),
        ("2M/min", "multiplier"),
        ("2 million per day", "multiplier"),
        ("1.000/s", "thousands"),
        ("100", "period is missing"),
        ("", "start with a count"),
        ("0/s", "count is 0"),
        ("1/0s", "period is 0"),
        ("-1/s", "negative"),
        ("5/10", "unit is missing"),
        ("5/month", "months differ"),
        ("5/fortnight", "time unit"),
        ("1 2/s", "spaces"),
        ("5/s/s", "text after"),
        ("99999999999999999999/s", "too large"),
        ("11/ns", "faster than"),
        ("1/11y", "10 years"),
        (&long, "256 bytes"),
    ];
    for (text, cause) in cases {
        let message = text.parse::<Rate>().unwrap_err().to_string();
        assert!(
            message.contains(cause) && message.contains("100/s") && message.len() < 300,
            "{message}"
        );
    }
}

#[test]
fn display_round_trips() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..5_000 {
        let period = Duration::from_nanos(random.u64(1..5_000) * 10u64.pow(random.u32(0..14)));
        let rate = Rate::new(random.u64(1..=10), period);
        assert_eq!(rate.to_string().parse(), Ok(rate));
    }
}

#[test]
fn constructor_error_names_value() {
    let rate = Rate::per_second(1);
    let errors = [
        (Rate::try_new(0, millis(1)).unwrap_err(), "count is 0"),
        (Rate::try_new(1, millis(0)).unwrap_err(), "period is 0"),
        (TokenBucket::new(rate).try_with_burst(0).unwrap_err(), "burst is 0"),
        (TokenBucket::new(rate).try_with_burst(u64::MAX).unwrap_err(), "burst is too large"),
        (SlidingWindow::try_new(Rate::per_day(1 << 41)).unwrap_err(), "1,099,511,627,776"),
        (
            SmoothWarmingUp::new(rate, millis(1)).try_with_cold_factor(f64::NAN).unwrap_err(),
            "cold factor of NaN",
        ),
    ];
    errors.iter().for_each(|(error, cause)| assert!(error.to_string().contains(cause), "{error}"));
}

#[test]
#[should_panic = "the count is 0"]
fn const_constructor_panics_with_cause() {
    Rate::per_second(0);
}

#[test]
fn printed_float_parses_within_one_ppm() {
    for expected in [10.0 / 13.0, 1.0 / 3_600.0, 1e6 / 7.0, 2e9 / 3.0, 1.0 / 86_400.0, 12.345_678] {
        let rate: Rate = format!("{expected}/s").parse().unwrap();
        let actual = rate.count() as f64 / rate.period().as_secs_f64();
        assert!((actual / expected - 1.0).abs() < 1e-6, "{rate} for {expected}");
        assert!(
            rate.count() as f64 <= expected.max(1.0),
            "the burst of {rate} is over a second's permits"
        );
    }
}

#[cfg(feature = "serde")]
#[test]
fn policies_round_trip_through_serde() {
    use atomic_limiter::{LeakyBucket, SmoothBursty};

    macro_rules! check_round_trip {
        ($text:literal, $policy:expr) => {
            assert_eq!(toml::from_str($text), Ok($policy));
            assert_eq!(toml::from_str(&toml::to_string(&$policy).unwrap()), Ok($policy));
        };
    }
    let rate = Rate::per_minute(60);
    check_round_trip!("rate = '60/min'", TokenBucket::new(rate));
    check_round_trip!("rate = '60/min'\nburst = 5", TokenBucket::new(rate).with_burst(5));
    check_round_trip!("rate = '60/min'", SlidingWindow::new(rate));
    check_round_trip!("rate = '60/min'", LeakyBucket::new(rate));
    check_round_trip!("rate = '60/min'\nqueue = 3", LeakyBucket::new(rate).with_queue(3));
    check_round_trip!(
        "rate = '60/min'\nmax_stored = '1.5 S'",
        SmoothBursty::new(rate).with_max_stored(millis(1_500))
    );
    check_round_trip!("rate = '60/min'\nwarm_up = '4s'", SmoothWarmingUp::new(rate, millis(4_000)));
}

#[cfg(feature = "serde")]
#[test]
fn serde_error_names_field() {
    let errors = [
        (toml::from_str::<TokenBucket>("rate = '0/s'").unwrap_err(), "`rate`"),
        (toml::from_str::<TokenBucket>("rate = '1/s'\nburst = 0").unwrap_err(), "`burst`"),
        (toml::from_str::<TokenBucket>("rate = '1/s'\nburst = -1").unwrap_err(), "`burst`"),
        (toml::from_str::<TokenBucket>("rate = '1/s'\nbrust = 2").unwrap_err(), "`brust`"),
        (toml::from_str::<SlidingWindow>("rate = '9000000000000/day'").unwrap_err(), "`rate`"),
        (toml::from_str::<SmoothWarmingUp>("rate = '1/s'").unwrap_err(), "`warm_up`"),
        (
            toml::from_str::<SmoothWarmingUp>("rate = '1/s'\nwarm_up = '1s'\ncold_factor = 0.5")
                .unwrap_err(),
            "`cold_factor`",
        ),
    ];
    errors.iter().for_each(|(error, field)| assert!(error.message().contains(field), "{error}"));
}
