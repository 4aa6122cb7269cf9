//! Draws ratios to memcached as an SVG bar chart.

use itertools::Itertools;

// Mid tones on no background, which read on light and dark pages alike.
const TEXT: &str = "#737d88";
const BAR: &str = "#2f81d6";

const WIDTH: f64 = 760.0;
const BARS_START: f64 = 340.0;
const LONGEST_BAR: f64 = 360.0;
const ROW: f64 = 26.0;

pub struct Bar {
    /// What is measured. Neighbours that share it stand under one heading.
    pub measure: &'static str,
    pub label: String,
    pub ratio: f64,
}

pub fn draw(bars: &[Bar]) -> String {
    let scale = LONGEST_BAR / bars.iter().map(|bar| bar.ratio).fold(1.0, f64::max);
    let parity = BARS_START + scale;
    let mut shapes = Vec::new();
    let mut y = 0.0;
    for (measure, group) in &bars.iter().chunk_by(|bar| bar.measure) {
        y += ROW * 1.3;
        shapes.push(format!(r#"<text x="8" y="{y:.0}" font-weight="bold">{measure}</text>"#));
        for Bar { label, ratio, .. } in group {
            y += ROW;
            let (top, length) = (y - 14.0, ratio * scale);
            let (label_end, figure_start) = (BARS_START - 10.0, (BARS_START + length).max(parity) + 8.0);
            shapes.extend([
                format!(r#"<text x="{label_end}" y="{y:.0}" text-anchor="end">{label}</text>"#),
                format!(
                    r#"<rect x="{BARS_START}" y="{top:.0}" width="{length:.1}" height="18" fill="{BAR}"/>"#
                ),
                format!(r#"<text x="{figure_start:.0}" y="{y:.0}" font-weight="bold">{ratio:.2}×</text>"#),
            ]);
        }
    }
    let (line_end, caption, height) = (y + 12.0, y + 28.0, y + 38.0);
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" viewBox="0 0 {WIDTH} {height:.0}" role="img"
 font-family="system-ui, sans-serif" font-size="14" fill="{TEXT}">
<title>Larder as a multiple of memcached</title>
{}
<path d="M{parity:.1} 40V{line_end:.0}" stroke="{TEXT}" stroke-width="2" stroke-dasharray="4 3"/>
<text x="{parity:.0}" y="{caption:.0}" text-anchor="middle">memcached = 1×</text>
</svg>
"#,
        shapes.join("\n")
    )
}
