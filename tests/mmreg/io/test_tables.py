from mmreg.io.tables import write_table


def test_write_table_escapes_file_name_that_is_not_utf8(tmp_path):
    write_table(tmp_path / "out.csv", [[b"M\xfcller.dcm".decode(errors="surrogateescape")]])
    assert (tmp_path / "out.csv").read_text() == "M\\udcfcller.dcm\n"
