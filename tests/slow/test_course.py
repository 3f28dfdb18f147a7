from tests.notebooks import check_lesson


def test_the_last_lessons_kernel_writes_from_inside_smollm2(smollm2_folder, python, tmp_path):
    assert check_lesson("5-your-kernel.md", python, tmp_path).count(" Paris") >= 4
