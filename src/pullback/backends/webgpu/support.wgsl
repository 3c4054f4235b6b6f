// What WGSL lacks. A shader gets only the functions that it calls.

fn mul_high(a: u32, b: u32) -> u32 {
  let first = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
  let second = (a & 0xffffu) * (b >> 16u) + (first & 0xffffu);
  return (a >> 16u) * (b >> 16u) + (first >> 16u) + (second >> 16u);
}

// A GPU's quotient may be 2.5 units off in the last place, so that 21 / 7 is under 3. One fused
// step mends that. Both are scaled first if the reciprocal or the residue would be subnormal, and
// `zero` keeps the compiler from taking the scale out again.
fn divide(a: f32, b: f32) -> f32 {
  let scale = select(select(1.0, 0x1p32f, abs(a) < 0x1p-90f), 0x1p-32f, abs(b) > 0x1p90f);
  let dividend = bitcast<f32>(bitcast<u32>(a * scale) | launch.zero);
  let divisor = bitcast<f32>(bitcast<u32>(b * scale) | launch.zero);
  let inverse = 1.0 / divisor;
  let rough = dividend * inverse;
  let mended = fma(fma(-rough, divisor, dividend), inverse, rough);
  return select(rough, mended, (bitcast<u32>(mended) & 0x7fffffffu) - 1u < 0x7f7fffffu);
}

// Mesa's software adapter gives a thread 65,535 steps in all, and then leaves each loop after one.
fn can_loop(zero: u32) -> bool {
  var steps = 0u;
  while (steps < zero + 2u) {
    steps++;
  }
  return steps == 2u;
}

// The half types. WGSL's own packing may round either way, and may drop subnormals and infinities.

fn from_float16(bits: u32) -> f32 {
  let magnitude = bits & 0x7fffu;
  let normal = (magnitude << 13u) + select(0x38000000u, 0x70000000u, magnitude >= 0x7c00u);
  let subnormal = bitcast<u32>(bitcast<f32>(magnitude | 0x3f000000u) - 0.5);
  return bitcast<f32>(select(normal, subnormal, magnitude < 0x400u) | ((bits & 0x8000u) << 16u));
}

fn to_float16(x: f32) -> u32 {
  let bits = bitcast<u32>(x);
  let magnitude = bits & 0x7fffffffu;
  let normal = min((magnitude - 0x37fff001u + ((magnitude >> 13u) & 1u)) >> 13u, 0x7c00u);
  let subnormal = bitcast<u32>(round(bitcast<f32>(magnitude) * 0x1p24f) + 0x1p23f) & 0x7ffu;
  let number = select(normal, subnormal, magnitude < 0x38800000u);
  return select(number, 0x7e00u, magnitude > 0x7f800000u) | ((bits >> 16u) & 0x8000u);
}

fn to_bfloat16(x: f32) -> u32 {
  let bits = bitcast<u32>(x);
  let rounded = (bits + 0x7fffu + ((bits >> 16u) & 1u)) >> 16u;
  return select(rounded, 0x7fc0u, (bits & 0x7fffffffu) > 0x7f800000u);
}

// int64, as its low word and its high word.

fn long_from_int(x: i32) -> vec2<u32> {
  return vec2(u32(x), u32(x >> 31u));
}

fn long_from_float(x: f32) -> vec2<u32> {
  let bits = bitcast<u32>(x);
  let exponent = (bits >> 23u) & 0xffu;
  let mantissa = vec2((bits & 0x7fffffu) | 0x800000u, 0u);
  let fraction_dropped = vec2(mantissa.x >> min(150u - exponent, 31u), 0u);
  let whole = long_shift_left(mantissa, exponent - 150u);
  let magnitude = select(whole, fraction_dropped, exponent < 150u);
  return select(magnitude, long_neg(magnitude), i32(bits) < 0);
}

// Rounds to nearest even, from the top 32 bits and whether any bit below them is set.
fn long_to_float(x: vec2<u32>) -> f32 {
  let magnitude = long_abs(x);
  let each = countLeadingZeros(magnitude);
  let zeros = each.y + select(0u, each.x, magnitude.y == 0u);
  let top = long_shift_left(magnitude, zeros);
  let round_up = ((top.y & 0xffu) | u32(top.x != 0u)) + ((top.y >> 8u) & 1u) > 0x80u;
  let bits = ((189u - zeros) << 23u) + (top.y >> 8u) + u32(round_up);
  return bitcast<f32>(select(bits | (x.y & 0x80000000u), 0u, zeros == 64u));
}

fn long_add(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
  let low = a.x + b.x;
  return vec2(low, a.y + b.y + u32(low < a.x));
}

fn long_sub(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
  return vec2(a.x - b.x, a.y - b.y - u32(a.x < b.x));
}

fn long_neg(x: vec2<u32>) -> vec2<u32> {
  return long_sub(vec2(0u), x);
}

fn long_abs(x: vec2<u32>) -> vec2<u32> {
  return select(x, long_neg(x), i32(x.y) < 0);
}

fn long_mul(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
  return vec2(a.x * b.x, mul_high(a.x, b.x) + a.x * b.y + a.y * b.x);
}

fn long_less(a: vec2<u32>, b: vec2<u32>) -> bool {
  return (i32(a.y) < i32(b.y)) | ((a.y == b.y) & (a.x < b.x));
}

fn long_shift_left(x: vec2<u32>, count: u32) -> vec2<u32> {
  let part = count & 31u;
  let low = x.x << part;
  let high = (x.y << part) | ((x.x >> 1u) >> (31u - part));
  return select(vec2(low, high), vec2(0u, low), (count & 32u) != 0u);
}

fn long_shift_right(x: vec2<u32>, count: u32) -> vec2<u32> {
  let part = count & 31u;
  let high = u32(i32(x.y) >> part);
  let low = (x.x >> part) | ((x.y << 1u) << (31u - part));
  return select(vec2(low, high), vec2(high, u32(i32(x.y) >> 31u)), (count & 32u) != 0u);
}

// Long division, a bit at a time. The quotient's bits move in as the dividend's move out.
fn long_unsigned_div(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
  var quotient = vec2(a.x / b.x, 0u);
  if ((a.y | b.y) != 0u) {
    quotient = a;
    var rest = vec2(0u);
    for (var bit = 0; bit < 64; bit++) {
      rest = long_shift_left(rest, 1u) | vec2(quotient.y >> 31u, 0u);
      let fits = (rest.y > b.y) | ((rest.y == b.y) & (rest.x >= b.x));
      rest = select(rest, long_sub(rest, b), fits);
      quotient = long_shift_left(quotient, 1u) | vec2(u32(fits), 0u);
    }
  }
  return quotient;
}

fn long_div(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
  let magnitude = long_unsigned_div(long_abs(a), long_abs(b));
  return select(magnitude, long_neg(magnitude), i32(a.y ^ b.y) < 0);
}
