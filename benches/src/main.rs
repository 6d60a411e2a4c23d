//! Prints the comparison tables: `benches [RUN_COUNT] [SECTION...]`. With no section it runs all,
//! and rewrites the results in `docs/benchmarks.md` and the chart.

mod chart;
mod direct;
mod http;
mod interfaces;
mod keyed;
mod redis;
mod server;
mod snapshots;
mod waiting;

use benches::harness::Report;

type Section = (&'static str, fn(&mut Report));

const SECTIONS: &[Section] = &[
    ("bucket", direct::time_bucket),
    ("window", direct::time_window),
    ("fixed", direct::time_fixed_window),
    ("interfaces", interfaces::time_interfaces),
    ("settlement", interfaces::time_settlement),
    ("waiting", waiting::time_waiting),
    ("keys", keyed::time_keys),
    ("memory", keyed::measure_memory),
    ("snapshots", snapshots::time_snapshots),
    ("http", http::time_http),
    ("server", server::time_server),
    ("redis", redis::time_redis),
];

const RESULTS_HEADING: &str = "\n## Results\n";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut selected: Vec<String> =
        std::env::args().skip(1).map(|name| name.to_lowercase()).collect();
    let run_count = selected
        .extract_if(.., |text| text.parse::<u8>().is_ok())
        .last()
        .map_or(Ok(5), |text| text.parse::<u8>())?;
    let names: Vec<&str> = SECTIONS.iter().map(|(name, _)| *name).collect();
    if let Some(unknown) = selected.iter().find(|name| !names.contains(&name.as_str())) {
        return Err(
            format!("there is no section {unknown}; choose from {}", names.join(", ")).into()
        );
    }
    let mut report = Report::default();
    for run in 1..=run_count {
        for (name, run_section) in SECTIONS.iter().filter(|(name, _)| {
            selected.is_empty() || selected.iter().any(|selected| selected == name)
        }) {
            let start = std::time::Instant::now();
            run_section(&mut report);
            eprintln!("run {run} of {run_count}: {name} took {:.0?}", start.elapsed());
        }
    }
    let tables = format!(
        "\nMedians of {run_count} runs, with each ratio's range.\n{}",
        report.format_tables()
    );
    print!("{tables}");
    if selected.is_empty() {
        let directory = std::path::Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs"));
        let page = std::fs::read_to_string(directory.join("benchmarks.md"))?;
        let method = page.split(RESULTS_HEADING).next().unwrap_or_default();
        std::fs::write(
            directory.join("benchmarks.md"),
            format!("{method}{RESULTS_HEADING}{tables}"),
        )?;
        std::fs::write(directory.join("ratios.svg"), chart::draw_chart(&report))?;
    }
    Ok(())
}
