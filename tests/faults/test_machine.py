from tests.systems.test_linux import ARM_1_3_4, CLOCK, INTEL_2_10, SIBLINGS, ZEN_4_8  # noqa: F401
