/* Short vectors with OpenCL's operators, and the helpers that the SIMT kernels expect.
   WIDE gives indices 64 bits. UNALIGNED is for arguments that start at no multiple of 16 bytes. */
#define EACH(lane, count) _Pragma("unroll") for (int lane = 0; lane < (count); lane++)

template <class T, int N> struct vec;
template <class T, int N> constexpr int alignment =
#ifdef UNALIGNED
    sizeof(T);
#else
    sizeof(T) * N < 16 ? sizeof(T) * N : 16;
#endif

#define LANEWISE(value, ...) { __VA_ARGS__ r; EACH(i, N) r.at[i] = value; return r; }
#define BINARY(Result, sign) \
    friend DEVICE Result operator sign(vec a, vec b) LANEWISE(a.at[i] sign b.at[i], Result)
#define UNARY(sign) friend DEVICE vec operator sign(vec a) LANEWISE(sign a.at[i], vec)

template <class T, int N> struct alignas(alignment<T, N>) vec {
    typedef T Lane;
    typedef vec<int, N> Truth;
    T at[N];

    vec() = default;
    /* One scalar for all lanes, or scalars and shorter vectors end to end. */
    template <class... Pieces> DEVICE vec(Pieces... pieces) {
        int filled = 0;
        (append(filled, pieces), ...);
        if (filled == 1) EACH(i, N) at[i] = at[0];
    }
    DEVICE void append(int &filled, T x) { at[filled++] = x; }
    template <int M> DEVICE void append(int &filled, vec<T, M> x) {
        EACH(i, M) at[filled++] = x.at[i];
    }
    BINARY(vec, +) BINARY(vec, -) BINARY(vec, *) BINARY(vec, /) BINARY(vec, %) BINARY(vec, &)
    BINARY(vec, |) BINARY(vec, ^) BINARY(vec, <<) BINARY(vec, >>) UNARY(-) UNARY(~)
    BINARY(Truth, <) BINARY(Truth, <=) BINARY(Truth, ==) BINARY(Truth, !=)
    BINARY(Truth, >) BINARY(Truth, >=)
};

#define TYPES(name, T) \
    typedef T name; typedef vec<T, 2> name##x2; typedef vec<T, 4> name##x4; typedef vec<T, 8> name##x8;
TYPES(i8, signed char) TYPES(i16, short) TYPES(i32, int) TYPES(i64, long) TYPES(f32, float)
TYPES(u8, unsigned char) TYPES(u16, unsigned short) TYPES(u32, unsigned) TYPES(u64, unsigned long)
TYPES(f64, double)

#ifdef WIDE
typedef i64 idx;
typedef u64 uidx;
#else
typedef i32 idx;
typedef u32 uidx;
#endif

/* For floats, a NaN wins. */
template <class T> DEVICE T LEAST(T a, T b) { return a < b || a != a ? a : b; }
template <class T> DEVICE T GREATEST(T a, T b) { return a > b || a != a ? a : b; }
#define BEATS(a, b) (((a) > (b)) | (((a) != (a)) & ((b) == (b))))
template <class T> DEVICE T magnitude(T x) { return x < 0 ? (T)(0 - (u64)x) : x; }

/* No index is negative here, and a constant divides an unsigned one faster. Only an empty tensor
   has a divisor of 0. */
DEVICE idx POSITIVE(idx x) { return x > 0 ? x : 0; }
DEVICE idx CLAMP(idx x, idx top) { return POSITIVE(x < top ? x : top); }
DEVICE idx DIVIDE(uidx x, idx by) { return x / (uidx)(by > 1 ? by : 1); }
DEVICE idx MODULO(uidx x, idx by) { return x % (uidx)(by > 1 ? by : 1); }
DEVICE bool INSIDE(i64 x, i64 limit) { return (u64)x < (u64)limit; }
DEVICE idx TRUSTED(i64 x, i64 limit) { return GREATEST(LEAST(x, limit - 1), 0L); }

/* An index from data. One that is out of range is reported, and reads as 0. */
DEVICE idx checked(i64 x, i64 limit, i64 *fault, int dispatch) {
    if (INSIDE(x, limit)) return x;
    fault[0] = dispatch + 1, fault[1] = x, fault[2] = limit;
    return 0;
}

template <class To, class T> DEVICE To convert(T x) { return (To)x; }
template <class To, class T> DEVICE To bits_as(T x) {
    union { T from; To to; } both = {x};
    return both.to;
}
template <class To, class T, int N> DEVICE To convert(vec<T, N> x)
    LANEWISE((typename To::Lane)x.at[i], To)
template <class To, class T, int N> DEVICE To bits_as(vec<T, N> x)
    LANEWISE(bits_as<typename To::Lane>(x.at[i]), To)
template <int FIRST, int N, class T, int M> DEVICE vec<T, N> lanes(vec<T, M> x)
    LANEWISE(x.at[FIRST + i], vec<T, N>)
template <class T, int N> DEVICE vec<T, N> select(vec<int, N> test, vec<T, N> a, vec<T, N> b)
    LANEWISE(test.at[i] ? a.at[i] : b.at[i], vec<T, N>)
template <int N, class T> DEVICE vec<T, N> load_unaligned(const T *from) LANEWISE(from[i], vec<T, N>)
template <class T, int N> DEVICE void store_unaligned(vec<T, N> x, T *to) {
    EACH(i, N) to[i] = x.at[i];
}

DEVICE float from_bf16(u16 bits) { return bits_as<f32>((u32)bits << 16); }
DEVICE u16 to_bf16(float x) {
    const u32 bits = bits_as<u32>(x);
    return (x != x ? bits | 0x400000u : bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
}

/* A function of scalars, for each lane. */
#define VECTORIZED(name)                                                  \
    template <class T, int N, class... More>                              \
    DEVICE auto name(vec<T, N> x, More... more)                           \
        LANEWISE(name(x.at[i], more.at[i]...), vec<decltype(name(x.at[0], more.at[0]...)), N>)
VECTORIZED(exp) VECTORIZED(log) VECTORIZED(sqrt) VECTORIZED(tanh) VECTORIZED(erf) VECTORIZED(sin)
VECTORIZED(cos) VECTORIZED(floor) VECTORIZED(rint) VECTORIZED(pow) VECTORIZED(fma) VECTORIZED(fabs)
VECTORIZED(fmod) VECTORIZED(mul_rn) VECTORIZED(magnitude) VECTORIZED(fast_divide)
VECTORIZED(to_e4m3)
VECTORIZED(from_f16) VECTORIZED(to_f16) VECTORIZED(from_bf16) VECTORIZED(to_bf16)
template <class T, int N> DEVICE vec<T, N> LEAST(vec<T, N> a, vec<T, N> b)
    LANEWISE(LEAST(a.at[i], b.at[i]), vec<T, N>)
template <class T, int N> DEVICE vec<T, N> GREATEST(vec<T, N> a, vec<T, N> b)
    LANEWISE(GREATEST(a.at[i], b.at[i]), vec<T, N>)

/* N pairs of 16-bit floats, as tensor cores take them. */
template <int N> DEVICE vec<u32, N> load_pairs(const u16 *from) {
#ifdef UNALIGNED
    LANEWISE(from[2 * i] | (u32)from[2 * i + 1] << 16, vec<u32, N>)
#else
    return *(const vec<u32, N> *)from;
#endif
}

template <int N> DEVICE vec<u16, 2 * N> unpaired(vec<u32, N> pairs) {
    vec<u16, 2 * N> halves;
    EACH(i, 2 * N) halves.at[i] = pairs.at[i / 2] >> i % 2 * 16;
    return halves;
}

/* True in the last of `count` blocks, which sees the others' stores. It resets the counter. */
DEVICE bool arrives_last(int *counter, int count) {
    __syncthreads();
    const bool is_last = threadIdx.x == 0 && arrive(counter) == count - 1;
    if (is_last) *counter = 0;
    return __syncthreads_or(is_last);
}
