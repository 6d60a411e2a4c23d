//! Draws the headline ratios.

use std::fmt::Write;

use benches::harness::Report;

const HEADLINES: [(&str, &str, &str); 10] = [
    ("Granted at 10⁶/s, 1 thr.", "governor", "Token bucket at 10⁶/s, 1 thread"),
    ("Granted at 10⁶/s, 2 thr.", "governor", "Token bucket at 10⁶/s, 2 threads"),
    ("Granted at 1,000/s, 1 thr.", "governor", "Token bucket at 1,000/s, 1 thread"),
    ("Granted at 1,000/s, 2 thr.", "governor", "Token bucket at 1,000/s, 2 threads"),
    ("Sharded, 1 thr.", "governor", "Sharded bucket, 1 thread"),
    ("Window of 1000, 1 granted, 2 thr.", "mutex", "Window of 1,000, 2 threads (vs mutex)"),
    ("1 u64 keys, 2 thr.", "governor", "One hot key, 2 threads"),
    ("10000 u64 keys, 2 thr.", "governor", "10,000 keys, 2 threads"),
    ("1000000 u64 keys, 1 thr.", "governor", "1,000,000 keys, 1 thread"),
    ("Per IP, fields, granted", "tower_governor", "HTTP per IP (vs tower_governor)"),
];

pub fn draw_chart(report: &Report) -> String {
    let find_ratio = |label: &str, peer: &str| {
        let (.., ratios) = report
            .rows
            .iter()
            .find(|row| row.label == label)?
            .peers
            .iter()
            .find(|(name, ..)| *name == peer)?;
        Some([0.0, 0.5, 1.0].map(|share| benches::harness::get_quantile(ratios.clone(), share)))
    };
    let bars: Vec<_> = HEADLINES
        .iter()
        .filter_map(|(label, peer, title)| Some((title, find_ratio(label, peer)?)))
        .collect();
    let (unit, height) =
        (320.0 / bars.iter().map(|bar| bar.1[1]).fold(1.0, f64::max), 70 + bars.len() * 28);
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="780" height="{height}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="#fff"/>
<text x="16" y="24" font-weight="bold">Times as fast as governor, or the peer named: median (range). The dashed line is level.</text>
"##
    );
    for (index, (title, [lowest, ratio, highest])) in bars.iter().enumerate() {
        let (y, width) = (44 + index * 28, ratio * unit);
        let _ = writeln!(
            svg,
            r##"<text x="290" y="{0}" text-anchor="end">{title}</text><rect x="300" y="{y}" width="{width:.0}" height="18" fill="#5b9bd5"/><text x="{1:.0}" y="{0}">{ratio:.1}× ({lowest:.1}–{highest:.1})</text>"##,
            y + 14,
            306.0 + width.max(unit),
        );
    }
    svg + &format!(
        "<path d=\"M{:.0} 38V{}\" stroke=\"#000\" stroke-dasharray=\"4\"/></svg>\n",
        300.0 + unit,
        height - 24
    )
}
