//! A bar chart of each variant's share of plain Envoy's requests for the same CPU time.

use rouse_tests::samples::Samples;

const LEFT: f64 = 290.0;
const FULL_BAR: f64 = 380.0;
const ROW: usize = 28;

pub fn draw(shares: &[(&str, Samples)]) -> String {
    let height = 50 + ROW * shares.len();
    let bars: String =
        shares.iter().enumerate().map(|(row, (name, share))| bar(row, name, share)).collect();
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{height}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="#fff"/>
<text x="10" y="22" font-weight="bold">Requests per CPU second, as a share of plain Envoy's (median and range)</text>
{bars}</svg>
"##
    )
}

fn bar(row: usize, name: &str, share: &Samples) -> String {
    let (top, median) = (38 + ROW * row, share.median());
    let [least, width, most] = [0.0, 0.5, 1.0].map(|at| (share.quantile(at) * FULL_BAR).round());
    let colour =
        if name.starts_with("Native") || name.starts_with("Wasm") { "#2563eb" } else { "#9ca3af" };
    format!(
        r##"<g transform="translate({LEFT} {top})"><text x="-8" y="14" text-anchor="end">{name}</text><rect width="{width}" height="20" fill="{colour}"/><path d="M{least} 10H{most}" stroke="#111"/><text x="{}" y="14">{median:.2}</text></g>
"##,
        most + 8.0
    )
}
