// The constants that Metal defines as macros.
#define M_E_F 2.718281828f
#define M_E_H half(M_E_F)
#define M_LOG2E_F 1.442695041f
#define M_LOG2E_H half(M_LOG2E_F)
#define M_LOG10E_F 0.4342944819f
#define M_LOG10E_H half(M_LOG10E_F)
#define M_LN2_F 0.6931471806f
#define M_LN2_H half(M_LN2_F)
#define M_LN10_F 2.302585093f
#define M_LN10_H half(M_LN10_F)
#define M_PI_F 3.141592654f
#define M_PI_H half(M_PI_F)
#define M_PI_2_F 1.570796327f
#define M_PI_2_H half(M_PI_2_F)
#define M_PI_4_F 0.7853981634f
#define M_PI_4_H half(M_PI_4_F)
#define M_1_PI_F 0.3183098862f
#define M_1_PI_H half(M_1_PI_F)
#define M_2_PI_F 0.6366197724f
#define M_2_PI_H half(M_2_PI_F)
#define M_2_SQRTPI_F 1.128379167f
#define M_2_SQRTPI_H half(M_2_SQRTPI_F)
#define M_SQRT2_F 1.414213562f
#define M_SQRT2_H half(M_SQRT2_F)
#define M_SQRT1_2_F 0.7071067812f
#define M_SQRT1_2_H half(M_SQRT1_2_F)

#define FLT_MAX metal::numeric_limits<float>::max()
#define FLT_MIN metal::numeric_limits<float>::min()
#define FLT_EPSILON metal::numeric_limits<float>::epsilon()
#define HALF_MAX metal::numeric_limits<half>::max()
#define HALF_MIN metal::numeric_limits<half>::min()
#define HALF_EPSILON metal::numeric_limits<half>::epsilon()
#define BFLT_MAX metal::numeric_limits<bfloat>::max()
#define BFLT_MIN metal::numeric_limits<bfloat>::min()
#define BFLT_EPSILON metal::numeric_limits<bfloat>::epsilon()
#define MAXFLOAT FLT_MAX
#define MAXHALF HALF_MAX
#define HUGE_VALH half(INFINITY)

#define CHAR_BIT 8
#define CHAR_MAX 127
#define CHAR_MIN (-128)
#define UCHAR_MAX 255
#define SHRT_MAX 32767
#define SHRT_MIN (-32768)
#define USHRT_MAX 65535
#define INT_MAX 2147483647
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 4294967295u
#define LONG_MAX 9223372036854775807l
#define LONG_MIN (-LONG_MAX - 1)
#define ULONG_MAX 18446744073709551615ul
#define INT32_MAX INT_MAX
#define INT32_MIN INT_MIN
#define UINT32_MAX UINT_MAX

#define __METAL_VERSION__ 310
#define __HAVE_BFLOAT__ 1
#define METAL_FUNC inline
