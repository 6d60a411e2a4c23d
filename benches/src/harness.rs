//! Times contenders in alternating rounds, and collects their medians over several runs.

use std::hint::black_box;
use std::sync::Barrier;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

const ROUNDS: usize = 9;
const ROUND: Duration = Duration::from_millis(15);

/// A name, and what measures one round.
pub type Contender<'a> = (&'static str, Box<dyn FnMut() -> f64 + 'a>);

/// One case: this crate's figure and each peer's ratio to it, from every run.
pub struct Row {
    pub section: String,
    pub label: String,
    pub values: Vec<f64>,
    /// Each peer's name, figures and ratios.
    pub peers: Vec<(&'static str, Vec<f64>, Vec<f64>)>,
}

#[derive(Default)]
pub struct Report {
    pub rows: Vec<Row>,
    section: String,
}

impl Report {
    pub fn start_section(&mut self, title: &str, unit: &str) {
        self.section = format!(
            "{title}\n\n| Case | atomic-limiter, {unit} | Others, and theirs ÷ ours |\n|---|---|---|"
        );
    }

    /// The first contender is this crate. A run's ratio is the median of its rounds' ratios.
    pub fn add_row(&mut self, label: impl Into<String>, contenders: Vec<Contender<'_>>) {
        self.add_rounds(label, ROUNDS, contenders);
    }

    /// With more than one round, a warm-up round comes first.
    pub fn add_rounds(
        &mut self,
        label: impl Into<String>,
        round_count: usize,
        mut contenders: Vec<Contender<'_>>,
    ) {
        let (label, warm_up_count) = (label.into(), usize::from(round_count > 1));
        let run_round = |_| contenders.iter_mut().map(|(_, measure)| measure()).collect();
        let rounds: Vec<Vec<f64>> =
            (0..warm_up_count + round_count).map(run_round).skip(warm_up_count).collect();
        let get_median = |select: &dyn Fn(&[f64]) -> f64| {
            get_quantile(rounds.iter().map(|round| select(round)).collect(), 0.5)
        };
        let index = self
            .rows
            .iter()
            .position(|row| (&row.section, &row.label) == (&self.section, &label))
            .unwrap_or_else(|| {
                let peers = contenders[1..]
                    .iter()
                    .map(|(name, _)| (*name, Vec::new(), Vec::new()))
                    .collect();
                self.rows.push(Row {
                    section: self.section.clone(),
                    label,
                    values: Vec::new(),
                    peers,
                });
                self.rows.len() - 1
            });
        self.rows[index].values.push(get_median(&|round| round[0]));
        for ((_, values, ratios), peer) in self.rows[index].peers.iter_mut().zip(1..) {
            values.push(get_median(&|round| round[peer]));
            ratios.push(get_median(&|round| round[peer] / round[0]));
        }
    }

    /// Figures that were measured together, one for each name.
    pub fn add_figures(&mut self, label: impl Into<String>, figures: &[(&'static str, f64)]) {
        self.add_rounds(
            label,
            1,
            figures
                .iter()
                .map(|&(name, value)| (name, Box::new(move || value) as Box<_>))
                .collect(),
        );
    }

    /// Each figure is the median of all runs, and each ratio has its range too.
    pub fn format_tables(&self) -> String {
        let get_median = |values: &[f64]| get_quantile(values.to_vec(), 0.5);
        let format_peer = |(name, values, ratios): &(&str, Vec<f64>, Vec<f64>)| {
            let [lowest, median, highest] =
                [0.0, 0.5, 1.0].map(|share| get_quantile(ratios.clone(), share));
            format!("{name} {:.1}: **{median:.2}×** ({lowest:.2}–{highest:.2})", get_median(values))
        };
        let mut text = String::new();
        for rows in self.rows.chunk_by(|a, b| a.section == b.section) {
            text += &format!("\n### {}\n", rows[0].section);
            for row in rows {
                let peers: Vec<_> = row.peers.iter().map(format_peer).collect();
                text += &format!(
                    "| {} | {:.1} | {} |\n",
                    row.label,
                    get_median(&row.values),
                    peers.join("; ")
                );
            }
        }
        text
    }
}

pub fn get_quantile(mut values: Vec<f64>, share: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * share) as usize]
}

pub fn run_threads<T: Send>(threads: usize, work: impl Fn(u64) -> T + Sync) -> Vec<T> {
    if threads == 1 {
        // A new thread could run on another core, at another speed than the last contender's.
        return vec![work(0)];
    }
    let (barrier, work) = (&Barrier::new(threads), &work);
    std::thread::scope(|scope| {
        let spawn = |thread| {
            scope.spawn(move || {
                barrier.wait();
                work(thread)
            })
        };
        let handles: Vec<_> = (0..threads as u64).map(spawn).collect();
        handles.into_iter().map(|handle| handle.join().unwrap()).collect()
    })
}

/// Nanoseconds per call, all threads together. Each thread makes its own caller, and at least
/// 99% of the answers must be `expected`, so that a row measures what it says.
pub fn time_per_thread<'a, F: FnMut() -> bool>(
    name: &'static str,
    threads: usize,
    expected: bool,
    caller: impl Fn(u64) -> F + Sync + 'a,
) -> Contender<'a> {
    let round = move || {
        let runs = run_threads(threads, |thread| {
            let (mut call, start, mut calls, mut expected_count) =
                (caller(thread), Instant::now(), 0, 0);
            while start.elapsed() < ROUND {
                let batch = (calls / 8).clamp(1, 4_096);
                expected_count += (0..batch).filter(|_| black_box(call()) == expected).count();
                calls += batch;
            }
            (start, Instant::now(), calls, expected_count)
        });
        let (calls, expected_count) =
            runs.iter().fold((0, 0), |sum, run| (sum.0 + run.2, sum.1 + run.3));
        assert!(
            expected_count * 100 >= calls * 99,
            "{name}: {expected_count} of {calls} answers were {expected}"
        );
        let span = runs.iter().map(|run| run.1).max().unwrap()
            - runs.iter().map(|run| run.0).min().unwrap();
        span.as_nanos() as f64 / calls as f64
    };
    (name, Box::new(round))
}

pub fn time_shared<'a>(
    name: &'static str,
    threads: usize,
    expected: bool,
    call: impl Fn() -> bool + Sync + Copy + 'a,
) -> Contender<'a> {
    time_per_thread(name, threads, expected, move |_| call)
}

/// A quantile of single calls' times in nanoseconds, two counter reads included.
pub fn measure_latency(
    threads: usize,
    calls: u64,
    share: f64,
    pause: Duration,
    call: impl Fn(u64) -> bool + Sync,
) -> f64 {
    let clock = quanta::Clock::new();
    let times = run_threads(threads, |thread| {
        let time = |index| {
            if !pause.is_zero() {
                std::thread::sleep(pause);
            }
            let start = clock.raw();
            black_box(call(thread * calls + index));
            clock.delta_as_nanos(start, clock.raw()) as f64
        };
        (0..calls).map(time).collect::<Vec<_>>()
    });
    get_quantile(times.concat(), share)
}

/// Passes on a result's outcome, and keeps the rest from being optimised away.
#[inline(always)]
pub fn keep_result<T, E>(result: Result<T, E>) -> bool {
    black_box(&result).is_ok()
}

#[inline(always)]
pub fn poll_once<T>(future: impl Future<Output = T>) -> Poll<T> {
    std::pin::pin!(future).poll(&mut Context::from_waker(Waker::noop()))
}
